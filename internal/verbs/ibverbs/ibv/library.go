// Package ibv calls libibverbs without cgo. The library is loaded when the
// first device is opened. C keeps no pointer to Go's memory: it reads what it
// is given during the call, and registered memory lies outside the heap.
package ibv

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

var (
	// ErrNoLibrary means that libibverbs could not be loaded.
	ErrNoLibrary = errors.New("cannot load libibverbs")
	// ErrNoProvider means that the library has no driver for the device.
	ErrNoProvider = errors.New("libibverbs has no provider for the device")
)

// function is an entry point of the library.
type function struct {
	name    string
	address uintptr
}

var lib struct {
	errnoLocation, statusString                       function
	getDeviceList, freeDeviceList                     function
	openDevice, closeDevice, queryDevice, queryPort   function
	getAsyncEvent, ackAsyncEvent                      function
	allocPD, deallocPD, regMR, deregMR                function
	createChannel, destroyChannel                     function
	createCQ, destroyCQ, getCQEvent, ackCQEvents      function
	createSRQ, destroySRQ, createAH, destroyAH        function
	createQP, modifyQP, destroyQP, attachQP, detachQP function
}

var load = sync.OnceValue(func() error {
	// Once a device has been removed, the library otherwise refuses to destroy
	// its objects, and their memory and the channel's descriptor leak.
	if err := os.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1"); err != nil {
		return err
	}
	handle, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return fmt.Errorf("%w (%w)", ErrNoLibrary, err)
	}
	for name, f := range map[string]*function{
		"__errno_location":         &lib.errnoLocation,
		"ibv_wc_status_str":        &lib.statusString,
		"ibv_get_device_list":      &lib.getDeviceList,
		"ibv_free_device_list":     &lib.freeDeviceList,
		"ibv_open_device":          &lib.openDevice,
		"ibv_close_device":         &lib.closeDevice,
		"ibv_query_device":         &lib.queryDevice,
		"ibv_query_port":           &lib.queryPort,
		"ibv_get_async_event":      &lib.getAsyncEvent,
		"ibv_ack_async_event":      &lib.ackAsyncEvent,
		"ibv_alloc_pd":             &lib.allocPD,
		"ibv_dealloc_pd":           &lib.deallocPD,
		"ibv_reg_mr":               &lib.regMR,
		"ibv_dereg_mr":             &lib.deregMR,
		"ibv_create_comp_channel":  &lib.createChannel,
		"ibv_destroy_comp_channel": &lib.destroyChannel,
		"ibv_create_cq":            &lib.createCQ,
		"ibv_destroy_cq":           &lib.destroyCQ,
		"ibv_get_cq_event":         &lib.getCQEvent,
		"ibv_ack_cq_events":        &lib.ackCQEvents,
		"ibv_create_srq":           &lib.createSRQ,
		"ibv_destroy_srq":          &lib.destroySRQ,
		"ibv_create_ah":            &lib.createAH,
		"ibv_destroy_ah":           &lib.destroyAH,
		"ibv_create_qp":            &lib.createQP,
		"ibv_modify_qp":            &lib.modifyQP,
		"ibv_destroy_qp":           &lib.destroyQP,
		"ibv_attach_mcast":         &lib.attachQP,
		"ibv_detach_mcast":         &lib.detachQP,
	} {
		f.name = name
		if f.address, err = purego.Dlsym(handle, name); err != nil {
			return fmt.Errorf("%w (%w)", ErrNoLibrary, err)
		}
	}
	return nil
})

// call returns the function's result and errno. purego does not capture errno
// on Linux, so the goroutine stays on its thread until that has been read.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) (uintptr, unix.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	location, _, _ := purego.SyscallN(lib.errnoLocation.address)
	errno := at[int32](location)
	*errno = 0
	result, _, _ := purego.SyscallN(f.address, args...)
	return result, unix.Errno(*errno)
}

// create calls a function that returns a new object, or NULL.
//
//go:uintptrescapes
func (f *function) create(args ...uintptr) (uintptr, error) {
	object, errno := f.call(args...)
	if object == 0 {
		return 0, f.failure(errno)
	}
	return object, nil
}

// do calls a function that returns 0, or else an error number or -1.
//
//go:uintptrescapes
func (f *function) do(args ...uintptr) error {
	result, errno := f.call(args...)
	switch code := int32(result); code {
	case 0:
		return nil
	case -1:
		return f.failure(errno)
	default:
		return f.failure(errnoOf(code))
	}
}

func (f *function) failure(errno unix.Errno) error {
	if errno == 0 {
		errno = unix.EIO
	}
	return fmt.Errorf("%s: %w", f.name, errno)
}

// errnoOf takes an error number of either sign, as providers differ.
func errnoOf(code int32) unix.Errno { return unix.Errno(max(code, -code)) }

// at views memory that C owns.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func (s Status) String() string {
	if load() != nil {
		return fmt.Sprintf("status %d", uint32(s))
	}
	text, _ := lib.statusString.call(uintptr(s))
	return unix.BytePtrToString(at[byte](text))
}
