package ibverbs

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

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

// ethernetWatch hears of changes to links. A RoCE port's MTU follows that of its
// Ethernet device, and no driver raises an event for that.
type ethernetWatch struct{ fd int }

func (e *endpoint) watchEthernet() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err == nil {
		e.ethernet = &ethernetWatch{fd: fd}
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK})
	}
	if err != nil {
		return fmt.Errorf("cannot watch the Ethernet device: %w", err)
	}
	e.watch(fd, e.readEthernetEvents)
	return nil
}

func (e *endpoint) readEthernetEvents() {
	if e.ethernet.heardOf(e.port.state().ethernet.index) {
		e.portChanged()
	}
}

// heardOf reads a batch of news, and reports whether any may concern a link.
func (w *ethernetWatch) heardOf(index int) (heard bool) {
	// Each datagram is one message, of which only the start matters.
	var start [unix.NLMSG_HDRLEN + 8]byte
	for range batchLen {
		_, err := unix.Read(w.fd, start[:])
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			break
		}
		heard = heard || err != nil || int(binary.NativeEndian.Uint32(start[unix.NLMSG_HDRLEN+4:])) == index
	}
	return heard
}

func (w *ethernetWatch) close() error {
	if w == nil {
		return nil
	}
	return unix.Close(w.fd)
}
