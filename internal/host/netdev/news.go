package netdev

import (
	"encoding/binary"
	"errors"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Changes says which of a link's facts are worth reading again.
type Changes uint8

const (
	ChangedLink Changes = 1 << iota
	ChangedAddresses
	ChangedGroups

	changedAll = ChangedLink | ChangedAddresses | ChangedGroups
)

// Announcements of multicast memberships, which only recent kernels make.
const (
	groupIPv4Memberships = 37 // RTNLGRP_IPV4_MCADDR
	groupIPv6Memberships = 38 // RTNLGRP_IPV6_MCADDR
	newMembership        = 56 // RTM_NEWMULTICAST
	deletedMembership    = 57 // RTM_DELMULTICAST
)

const (
	newsBufLen = 8 << 10
	// maxNewsPerCall keeps a storm of routes from stalling the data path. What
	// is left keeps the descriptor readable.
	maxNewsPerCall = 1024
)

func (l *Link) subscribe() (err error) {
	l.news, err = nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFINFO, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return err
	}
	for _, group := range []int{unix.RTNLGRP_NEXTHOP, groupIPv4Memberships, groupIPv6Memberships} {
		// A kernel that refuses a group has no such news to give.
		_ = unix.SetsockoptInt(l.Fd(), unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group)
	}
	l.newsBuf = make([]byte, newsBufLen)
	return nil
}

// Fd returns a descriptor that is readable when Changed has work to do.
func (l *Link) Fd() int { return l.news.GetFd() }

// Changed takes in the kernel's news without blocking, and forgets the next
// hops if routing may have changed. If news was lost it reports everything.
func (l *Link) Changed() Changes {
	var changes Changes
	for range maxNewsPerCall {
		n, err := unix.Read(l.Fd(), l.newsBuf)
		if errors.Is(err, unix.ENOBUFS) {
			changes = changedAll
			l.Expire()
			continue
		}
		if err != nil {
			break
		}
		ours, rerouted := readNews(l.newsBuf[:n], l.index)
		changes |= ours
		if rerouted {
			l.Expire()
		}
	}
	return changes
}

// readNews sums up one datagram for the link with the given index. It reads
// only the start of each message, so the last may be cut short.
func readNews(b []byte, index int) (changes Changes, rerouted bool) {
	// Messages about links, addresses and memberships have the index here.
	const indexAt = unix.NLMSG_HDRLEN + 4
	native := binary.NativeEndian
	for len(b) >= indexAt+4 {
		var about Changes
		switch native.Uint16(b[4:]) {
		case newMembership, deletedMembership:
			about = ChangedGroups
		case unix.RTM_NEWLINK, unix.RTM_DELLINK:
			// Older kernels do not announce the groups that come and go with it.
			about = ChangedLink | ChangedGroups
		case unix.RTM_NEWADDR, unix.RTM_DELADDR:
			about = ChangedAddresses
		}
		// Any link or address counts: IPv4 routes vanish with them unannounced.
		rerouted = rerouted || about != ChangedGroups
		if int(native.Uint32(b[indexAt:])) == index {
			changes |= about
		}
		length := (uint64(native.Uint32(b)) + unix.NLMSG_ALIGNTO - 1) &^ (unix.NLMSG_ALIGNTO - 1)
		if length < unix.NLMSG_HDRLEN || length > uint64(len(b)) {
			break
		}
		b = b[length:]
	}
	return changes, rerouted
}
