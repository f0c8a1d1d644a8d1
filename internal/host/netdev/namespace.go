package netdev

import (
	"errors"
	"fmt"
	"runtime"
	"strings"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const namedNamespaces = "/var/run/netns/"

// InNamespace runs do in a network namespace, given by its name in `ip netns`
// or by a path. The empty name means the caller's own.
func InNamespace(name string, do func() error) error {
	if name == "" {
		return do()
	}
	path := name
	if !strings.Contains(name, "/") {
		path = namedNamespaces + name
	}
	// O_NONBLOCK, because a mistaken path may be a pipe's.
	target, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return explainNamespace(name, err)
	}
	defer unix.Close(target)

	// If the thread cannot come back it stays locked, and so ends together with
	// this goroutine instead of running others in the wrong namespace.
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var restored bool
		if restored, err = visit(name, netns.NsHandle(target), do); restored {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return err
}

func visit(name string, target netns.NsHandle, do func() error) (restored bool, err error) {
	home, err := netns.Get()
	if err != nil {
		return true, fmt.Errorf("cannot open the current network namespace: %w; mount /proc", err)
	}
	defer home.Close()
	if err := netns.Set(target); err != nil {
		return true, explainNamespace(name, err)
	}
	err = do()
	return netns.Set(home) == nil, err
}

func explainNamespace(name string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("there is no network namespace %q; see `ip netns list`, or make one with `ip netns add`", name)
	case errors.Is(err, unix.EINVAL):
		return fmt.Errorf("%q is not a network namespace; give a name from `ip netns list` or a path such as /proc/PID/ns/net", name)
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return fmt.Errorf("cannot enter the network namespace %q: %w; run as root (sudo) or with CAP_SYS_ADMIN", name, err)
	}
	return fmt.Errorf("cannot enter the network namespace %q: %w", name, err)
}
