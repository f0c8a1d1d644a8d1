package ibverbs

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/wire"
)

// On RoCE, making an address handle, connecting a queue pair and sending a
// management datagram each have the kernel find the next hop's MAC address, and
// sleep for a second if that host does not answer. So that a dead peer cannot
// stall the others, none is tried until the kernel knows the address.

const (
	// A host on the link answers well within hopPolls × hopPoll.
	hopPoll  = 200 * time.Microsecond
	hopPolls = 15
	// hopPause follows a wait that timed out. It bounds the share of time that any
	// number of dead peers can take.
	hopPause = 250 * time.Millisecond

	hopKnown = netlink.NUD_PERMANENT | netlink.NUD_NOARP | netlink.NUD_REACHABLE |
		netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE
)

var errSilentHop = errors.New("no answer to ARP or neighbour discovery on the Ethernet link; check that the peer is up")

// nextHops guards the calls that need a MAC address.
type nextHops struct{ pausedUntil time.Time }

// checkNextHop fails if the kernel would sleep over a destination.
func (e *endpoint) checkNextHop(to wire.GID) error {
	p := e.port.state()
	if !p.isRoCE() || to.IsMulticast() || p.ethernet.index == 0 {
		return nil
	}
	return e.hops.check(p.ethernet.index, p.gid.GID.Addr(), to.Addr(), e.now)
}

// check starts the resolution of a next hop that the kernel does not know, and
// gives it a moment. Where it cannot tell, it leaves the outcome to the kernel.
func (h *nextHops) check(link int, from, to netip.Addr, now time.Time) error {
	hop, ok := routeTo(link, from, to)
	if !ok {
		return nil
	}
	switch state := neighbourState(hop); {
	case state&hopKnown != 0:
		return nil
	case state == netlink.NUD_INCOMPLETE: // we have already waited for it
		return errSilentHop
	case !solicit(hop):
		return nil
	}
	paused := now.Before(h.pausedUntil)
	for polls := 0; neighbourState(hop)&hopKnown == 0; polls++ {
		if paused {
			return errSilentHop
		}
		if polls == hopPolls {
			h.pausedUntil = now.Add(hopPause)
			return errSilentHop
		}
		// The runtime would round so short a sleep up to a millisecond.
		_ = unix.Nanosleep(&unix.Timespec{Nsec: int64(hopPoll)}, nil)
	}
	return nil
}

// routeTo names the neighbour that leads to an address, if one does.
func routeTo(link int, from, to netip.Addr) (netlink.Neigh, bool) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice(), OifIndex: link})
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST {
		return netlink.Neigh{}, false
	}
	ip := net.IP(to.AsSlice())
	if via, ok := routes[0].Via.(*netlink.Via); ok {
		ip = via.Addr
	} else if routes[0].Gw != nil {
		ip = routes[0].Gw
	}
	return netlink.Neigh{LinkIndex: routes[0].LinkIndex, Family: nl.GetIPFamily(ip), IP: ip}, true
}

// solicit has the kernel act as if it had a packet for the neighbour.
func solicit(hop netlink.Neigh) bool {
	hop.Flags = netlink.NTF_USE
	return netlink.NeighSet(&hop) == nil
}

// neighbourState returns NUD_NONE where the kernel has no entry.
func neighbourState(hop netlink.Neigh) int {
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, 0)
	request.AddData(&netlink.Ndmsg{Family: uint8(hop.Family), Index: uint32(hop.LinkIndex)})
	request.AddData(nl.NewRtAttr(netlink.NDA_DST, hop.IP))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return listedState(hop)
	}
	if err == nil && len(messages) > 0 {
		if entry, err := netlink.NeighDeserialize(messages[0]); err == nil {
			return entry.State
		}
	}
	return netlink.NUD_NONE
}

// listedState is for kernels before 5.0, which give only the whole table.
func listedState(hop netlink.Neigh) int {
	entries, _ := netlink.NeighList(hop.LinkIndex, hop.Family)
	for i := range entries {
		if entries[i].IP.Equal(hop.IP) {
			return entries[i].State
		}
	}
	return netlink.NUD_NONE
}
