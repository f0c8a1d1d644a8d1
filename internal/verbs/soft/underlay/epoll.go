package underlay

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// epoll stands for all the descriptors that are rarely ready, so that a sleep costs
// the same however many groups and busy flows there are.
type epoll struct {
	fd     int
	events [16]unix.EpollEvent
}

func (e *epoll) add(fd int, events uint32) error {
	return unix.EpollCtl(e.fd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// remove must come before close, which would leave fd in the set while another
// process holds a copy. It does nothing if fd is not in the set.
func (e *epoll) remove(fd int) { _ = unix.EpollCtl(e.fd, unix.EPOLL_CTL_DEL, fd, nil) }

// ready does not wait, and so bypasses Go's scheduler.
func (e *epoll) ready() []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd), uintptr(unsafe.Pointer(&e.events)), uintptr(len(e.events)), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return e.events[:n]
}
