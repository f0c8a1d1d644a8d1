package ipoib

import (
	"time"

	"ipoibd/internal/wire"
)

// The subnet administrator keeps one membership of a group for all interfaces on
// a port, so none of them may leave while another is there.

// sharingRecheck spaces out the looks for a kernel interface.
const sharingRecheck = 100 * time.Millisecond

// informSubnet passes the port's facts on, and reports whether it is shared.
func (e *engine) informSubnet() (shared bool) {
	info := e.link.port
	// Toward the fabric, any other interface on the port is like the kernel's.
	info.KernelIPoIB = info.KernelIPoIB || e.link.sibling
	e.subnet.SetPort(info, e.link.pkey)
	return info.KernelIPoIB
}

// beforeLeave looks for a kernel interface that has appeared since the port was
// last read: loading ib_ipoib raises no event.
func (e *engine) beforeLeave(now time.Time) {
	l := &e.link
	if e.sa == nil || l.port.KernelIPoIB || now.Sub(l.sharingChecked) < sharingRecheck {
		return
	}
	l.sharingChecked = now
	if info, err := e.port.Info(); err == nil && info.KernelIPoIB {
		l.port.KernelIPoIB, l.recheckAt = true, now
		e.informSubnet()
	}
}

// meetSibling stops the leaving of groups once another interface is heard on our port.
func (e *engine) meetSibling(station wire.Station, now time.Time) {
	if l := &e.link; e.isSibling(station) && !l.sibling {
		l.sibling = true
		if !l.port.KernelIPoIB {
			l.recheckAt = now
		}
	}
}

func (e *engine) isSibling(station wire.Station) bool {
	self := e.link.self
	return e.sa != nil && station.GID == self.GID && station.QPN != self.QPN
}
