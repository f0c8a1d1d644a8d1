package netns

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

// In this file a sends, and the topology is threeHosts or twoHosts.

// groups holds one of each family, and mgids their names on the fabric (RFC 4391).
var (
	groups = addrs("239.1.2.3", "ff05::1:3")
	mgids  = []string{"ff12:401b:ffff::f01:203", "ff12:601b:ffff::1:3"}
)

// routeGroups makes ib0 the way out for groups.
func (h *host) routeGroups() {
	h.t.Helper()
	h.run("ip route add 239.0.0.0/8 dev ib0")
	h.run("ip -6 route add multicast ff05::/16 dev ib0 table local")
}

// awaitMembership waits until the daemon has joined a group, or has left it.
func (h *host) awaitMembership(mgid string, want bool) {
	h.t.Helper()
	eventually(h.t, func() error {
		all := h.status().Groups
		joined := slices.Contains(all, ipoib.GroupStatus{MGID: mgid, State: "joined"})
		return expect(joined == want, "%s: membership of %s is %v: %v", h.name, mgid, joined, all)
	})
}

// startGroupFlow has the members join the group of a family, then sends to it.
func (h *host) startGroupFlow(spec stream.Spec, family int, members ...*host) *flow {
	h.t.Helper()
	to := freshPort(groups[family])
	sockets := make([]*net.UDPConn, len(members))
	for i, member := range members {
		sockets[i] = member.listenUDP(to)
		member.awaitMembership(mgids[family], true)
	}
	return h.startFlowTo(spec, to, sockets...)
}

func TestMembershipsFollowTheHost(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		upAll([]*host{a, b, c}, "--mode", mode)
		a.routeGroups()
		underlayGroups := func() int { return strings.Count(b.run("ip -4 maddress show dev eth0"), "inet") }
		spec := stream.Spec{Size: 1000, Rate: 1000, Count: 100}

		for family, group := range groups {
			before, overheard := underlayGroups(), c.counter("rx_bytes")
			to := freshPort(group)
			socket := b.listenUDP(to)
			b.awaitMembership(mgids[family], true)
			if now := underlayGroups(); now != before+1 {
				t.Errorf("joining %v took the underlay from %d groups to %d", group, before, now)
			}

			a.startFlowTo(spec, to, socket).arrivesPerfectly()
			// The hosts' own reports and solicitations come to far less.
			if overheard = c.counter("rx_bytes") - overheard; overheard > uint64(spec.Size*spec.Count/10) {
				t.Errorf("c is no member of %v, but received %d bytes", group, overheard)
			}

			socket.Close()
			b.awaitMembership(mgids[family], false)
			if now := underlayGroups(); now != before {
				t.Errorf("after leaving %v the underlay has %d groups, and before had %d", group, now, before)
			}
		}
	})
}

func TestLargeMulticastReachesEveryMemberOnce(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		upAll([]*host{a, b}, "--mode", mode)
		c.up("--set cm.accept=0")
		a.routeGroups()
		for family := range groups {
			for _, size := range []int{8000, 60000} {
				a.startGroupFlow(few(size), family, b, c).arrivesPerfectly()
			}
		}
	})
}

func TestBroadcastsReachEveryHost(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		upAll([]*host{a, b, c}, "--mode", mode)
		a.run("ip route add default dev ib0")
		for _, ip := range addrs("255.255.255.255", "10.0.0.255", "ff02::1%ib0") {
			for _, size := range []int{100, 8000} {
				to := freshPort(ip)
				anywhere := netip.AddrPortFrom(netip.IPv6Unspecified(), to.Port())
				a.startFlowTo(few(size), to, b.listenUDP(anywhere), c.listenUDP(anywhere)).arrivesPerfectly()
			}
		}
	})
}

// On RoCE no sender can know that a group is empty, so the packets count as sent.
func TestAnEmptyGroupIsCountedNotLogged(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		daemons := upAll([]*host{a, b}, "--mode", mode)
		a.routeGroups()
		// Each burst fits the TUN's queue, however long the daemon is kept waiting.
		const packets, burst = 10000, 1000

		for _, group := range groups {
			logged, counted := daemons[0].log()+daemons[1].log(), a.counter("tx_multicast_packets")
			to := freshPort(group)
			for sent := uint64(burst); sent <= packets; sent += burst {
				a.startFlowTo(stream.Spec{Size: 100, Rate: 50000, Count: burst}, to).finish()
				eventually(t, func() error {
					count := a.counter("tx_multicast_packets") - counted
					return expect(count >= sent, "%d of %d packets to %v were counted", count, sent, group)
				})
			}
			if daemons[0].log()+daemons[1].log() != logged {
				t.Errorf("sending to %v was logged", group)
			}
			if took := a.probe(to, b.listenUDP(to)); took > 5*time.Second {
				t.Errorf("a listener that joined %v later waited %v", group, took)
			}
		}
	})
}
