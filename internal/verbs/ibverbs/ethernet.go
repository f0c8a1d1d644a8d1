package ibverbs

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/rtnl"
	"ipoibd/internal/verbs/ibverbs/ibv"
)

// roceOverhead is what surrounds a datagram: IPv6, UDP, BTH, DETH and ICRC.
const roceOverhead = 40 + 8 + 12 + 8 + 4

// ethernet is the device under a RoCE port. It is zero if there is none here.
type ethernet struct{ index, mtu int }

func findEthernet(name string) ethernet {
	if name == "" {
		return ethernet{}
	}
	link, err := netlink.LinkByName(name)
	if err != nil {
		return ethernet{}
	}
	return ethernet{link.Attrs().Index, link.Attrs().MTU}
}

// carried lowers an MTU's code until its packets fit the device. Intel's irdma
// reports the MTU without allowing for the headers.
func (d ethernet) carried(code uint32) uint32 {
	for d.mtu > 0 && code > ibv.MTU256 && mtuBytes(code)+roceOverhead > d.mtu {
		code--
	}
	return code
}

// ethernetWatch follows link notifications. A RoCE port's MTU follows that of
// its Ethernet device, and no driver raises an event when it changes.
type ethernetWatch struct {
	monitor *rtnl.Monitor
	last    ethernet // as last notified
}

func (e *endpoint) watchEthernet() error {
	monitor, err := rtnl.Open(unix.RTNLGRP_LINK)
	if err != nil {
		return fmt.Errorf("cannot watch the Ethernet device: %w", err)
	}
	e.ethernet = &ethernetWatch{monitor: monitor, last: e.port.state().ethernet}
	e.watch(monitor.Fd(), func() {
		if e.ethernet.mtuChanged(e.port.state().ethernet.index) {
			e.portChanged()
		}
	})
	return nil
}

// mtuChanged reads a batch of notifications, and reports whether the MTU of the
// device with this index may have changed.
func (w *ethernetWatch) mtuChanged(index int) (changed bool) {
	_, lost := w.monitor.Read(batchLen, func(m rtnl.Message) {
		if m.Index() == index {
			notified := ethernet{index, notifiedMTU(m)}
			changed, w.last = changed || notified != w.last, notified
		}
	})
	if lost {
		w.last = ethernet{}
	}
	return changed || lost
}

// notifiedMTU returns the MTU in a link notification, or 0 if the link is gone.
func notifiedMTU(m rtnl.Message) int {
	if m.Type != unix.RTM_NEWLINK || len(m.Data) < unix.SizeofIfInfomsg {
		return 0
	}
	for kind, value := range rtnl.Attributes(m.Data[unix.SizeofIfInfomsg:]) {
		if kind == unix.IFLA_MTU && len(value) == 4 {
			return int(binary.NativeEndian.Uint32(value))
		}
	}
	return 0
}

func (w *ethernetWatch) close() error {
	if w == nil {
		return nil
	}
	return w.monitor.Close()
}
