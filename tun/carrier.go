package tun

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	runningPoll  = 100 * time.Microsecond
	runningPolls = 200
)

// SetCarrier tells the host whether the link can carry packets. Turning it on
// waits, briefly, until the kernel has started to use the link. Kernels before
// 5.0 lack TUNSETCARRIER, and always show a carrier.
//
// It touches no counter or buffer, so it may run beside Read, Write and Flush.
func (d *Device) SetCarrier(on bool) error {
	value := 0
	if on {
		value = 1
	}
	err := unix.IoctlSetPointerInt(d.fd, unix.TUNSETCARRIER, value)
	switch {
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOTTY):
		return nil
	case errors.Is(err, unix.EBADFD):
		return ErrGone
	case err != nil:
		return fmt.Errorf("setting the carrier: %w", err)
	}
	if on {
		d.awaitRunning()
	}
	return nil
}

// awaitRunning waits for the kernel's linkwatch worker to act on a new carrier. Until
// then, whatever the host sends is dropped.
func (d *Device) awaitRunning() {
	var self unix.Ifreq
	if unix.IoctlIfreq(d.fd, unix.TUNGETIFF, &self) != nil {
		return
	}
	for range runningPolls {
		flags, err := d.query(self.Name(), unix.SIOCGIFFLAGS)
		if err != nil || flags.Uint16()&unix.IFF_UP == 0 {
			return
		}
		if flags.Uint16()&unix.IFF_RUNNING != 0 {
			// The worker sets the flag before it starts the queue. An ethtool
			// request waits for the RTNL lock, which the worker holds throughout.
			_, _ = unix.IoctlGetEthtoolDrvinfo(d.socket, self.Name())
			return
		}
		time.Sleep(runningPoll)
	}
}
