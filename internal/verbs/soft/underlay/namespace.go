package underlay

import (
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// namespace is the network namespace in which a link was opened. Sockets for
// groups are made later, perhaps on a thread that is in another.
type namespace struct{ handle netns.NsHandle }

func currentNamespace() namespace {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := netns.Get()
	if err != nil {
		return namespace{netns.None()} // without /proc, stay wherever the caller is
	}
	return namespace{handle}
}

// socket needs no privilege unless the calling thread is in another namespace.
func (n *namespace) socket(family, kind int) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	here := currentNamespace()
	defer here.close()
	if !n.handle.IsOpen() || !here.handle.IsOpen() || n.handle.Equal(here.handle) {
		return unix.Socket(family, kind, 0)
	}
	if err := netns.Set(n.handle); err != nil {
		return -1, err
	}
	fd, err := unix.Socket(family, kind, 0)
	if netns.Set(here.handle) != nil {
		runtime.LockOSThread() // for good: no other goroutine may inherit this thread
	}
	return fd, err
}

func (n *namespace) close() {
	if n.handle.IsOpen() {
		n.handle.Close()
	}
}
