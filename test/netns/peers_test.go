package netns

import (
	"fmt"
	"net/netip"
	"testing"

	"ipoibd/ipoib"
)

// routedHosts puts three hosts on a subnet each, so no multicast passes between them.
//
//	a eth0 ---- port1 \
//	b eth0 ---- port2 -- router
//	c eth0 ---- port3 /
func routedHosts(t *testing.T, ipv6 bool) (a, b, c *host) {
	t.Helper()
	router := newHost(t, "router")
	router.forward()
	pattern := "172.20.%d.%d"
	if ipv6 {
		pattern = "2001:db8:%d::%d"
	}
	join := func(name string, n int) *host {
		h, port := newHost(t, name), fmt.Sprint("port", n)
		gateway := netip.MustParseAddr(fmt.Sprintf(pattern, n, 1))
		h.number(n)
		h.underlay = gateway.Next()
		cable(h, "eth0", router, port, jumbo.mtu)
		router.addAddress(port, gateway)
		h.addAddress("eth0", h.underlay)
		h.run("ip route add default via", gateway)
		eventually(t, h.reaches(gateway))
		return h
	}
	return join("a", 1), join("b", 2), join("c", 3)
}

func TestPeersStandInForMulticast(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := routedHosts(t, mode == datagram)
		a.up("--mode", mode, "--peer", b.underlay)
		b.up("--mode", mode, "--peer", a.underlay)
		c.up("--mode", mode, "--peer", a.underlay, "--set neigh.retrans_time=200ms")
		a.routeGroups()
		a.awaitTransport(b.ip4, transportOf(mode))
		exchangeBulk(a, b)

		// c lists a, but a does not list c.
		c.pingFails(a.ip4, unreachable(a.ip4))
		if a.counter("foreign_source") == 0 {
			t.Error("a did not count c's packets as foreign")
		}

		a.run("ipoibd sysctl", verbatim(fmt.Sprint("soft.peers=", b.underlay, " ", c.underlay)))
		for family := range groups {
			a.awaitTransport(c.ips()[family], transportOf(mode))
			a.startGroupFlow(few(8000), family, b, c).arrivesPerfectly()
		}

		a.saveTunables(fmt.Sprintln("net.ipoib.ib0.soft.peers =", c.underlay))
		eventually(t, func() error { return expect(b.reaches(a.ip4)() != nil, "b reaches a, which no longer lists it") })
		eventually(t, c.reaches(a.ip4))
	})
}

// The topology is twoHosts, so each group packet comes by multicast and as a copy.
func TestPeersBesideMulticastRepeatNothing(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	// One list serves all hosts, so it names each host to itself too.
	upAll([]*host{a, b}, "--peer", a.underlay, "--peer", b.underlay)
	a.routeGroups()
	for family := range groups {
		a.startGroupFlow(few(8000), family, b).arrivesPerfectly()
	}
}

func TestAPeersFragmentsCountAsReceived(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b})
	a.ping(b.ip4)
	const size = 20000
	a.run("ping -c 1 -w 20 -s", size, b.ip4)
	if p := a.peer(b.ip4); p.RxBytes < size || p.RxTransport != "UD" {
		t.Errorf("after an echo of %d bytes: %+v", size, p)
	}
}
