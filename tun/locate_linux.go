package tun

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Locate returns the interface's network namespace and its name there, both of
// which the operator may have changed. It may run beside Read, Write and Flush.
func (d *Device) Locate() (namespace *os.File, name string, err error) {
	var self unix.Ifreq
	if err := unix.IoctlIfreq(d.fd, unix.TUNGETIFF, &self); err != nil {
		return nil, "", ErrGone
	}
	fd, err := unix.IoctlRetInt(d.fd, unix.TUNGETDEVNETNS)
	if errors.Is(err, unix.EINVAL) { // Before Linux 5.2, only its first namespace is known.
		fd, err = unix.IoctlRetInt(d.socket, unix.SIOCGSKNS)
	}
	switch {
	case errors.Is(err, unix.EBADFD):
		return nil, "", ErrGone
	case err != nil:
		return nil, "", fmt.Errorf("cannot find the network namespace of %s: %w", self.Name(), err)
	}
	return os.NewFile(uintptr(fd), "network namespace"), self.Name(), nil
}
