package netns

import (
	"net/netip"
	"testing"

	"ipoibd/ipoib"
)

// Both gateways hold the same far addresses, so which of them receives a stream
// shows which next hop the daemon chose.
//
//	           +-- b, with 172.16.0.1 and fd01::1 on lo
//	a -- ib0 --+
//	           +-- c, with the same
func TestNextHopFollowsRoutesAndRules(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		upAll([]*host{a, b, c}, "--mode", mode)
		for family, far := range addrs("172.16.0.1", "fd01::1") {
			viaB, viaC := b.ips()[family], c.ips()[family]
			ip := func(command ...any) { a.run("ip", familyFlag(far), command) }
			goesTo := func(gateway *host) {
				t.Helper()
				a.startFlow(few(100), far, gateway).arrivesPerfectly()
			}
			for _, gateway := range []*host{b, c} {
				gateway.run("ip address add", far, "dev lo")
			}
			network := subnetOf(far).Masked()

			ip("route add default via", viaB)
			goesTo(b)
			ip("route add", network, "via", viaC)
			goesTo(c)
			ip("route replace", network, "via", viaB)
			goesTo(b)

			// A second table counts once a rule names it, and for that source alone.
			other := addrs("10.0.0.100", "fd00::100")[family]
			ip("route add default via", viaC, "table 100")
			ip("rule add from", other, "table 100")
			goesTo(b)
			ip("rule add from", a.ips()[family], "table 100")
			if isEthernet(t) && far.Is6() {
				goesTo(b) // The kernel routes a socket's IPv6 before it picks the source.
			} else {
				goesTo(c)
			}
			ip("rule delete from", a.ips()[family], "table 100")
			goesTo(b)

			ip("route replace", network, "via inet6", c.linkLocal(), "dev ib0")
			goesTo(c)
			ip("route delete", network)
			goesTo(b)
		}
	})
}

// b is the router. A packet that it forwards has a source that is not its own, and
// a rule for that source must still choose the next hop.
//
//	                                    +-- a, with 172.16.0.1 and fd01::1 on lo
//	edge eth1 -- 1500 bytes -- eth1 b --+
//	                               ib0  +-- c, with the same
func TestHostRoutesBetweenTheLinkAndEthernet(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		edge := newHost(t, "edge")
		edge.ip4, edge.ip6 = netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("fd02::2")
		cable(b, "eth1", edge, "eth1", standard.mtu)
		b.forward()
		upAll([]*host{a, b, c}, "--mode", mode)

		for family, near := range addrs("198.51.100.1", "fd02::1") {
			b.addAddress("eth1", near)
			edge.addAddress("eth1", edge.ips()[family])
			edge.run("ip route add default via", near)
			for _, h := range []*host{a, c} {
				h.run("ip route add default via", b.ips()[family])
			}
		}
		// TCP starts with Ethernet's segment size, and is merged and cut on its way.
		exchangeBulk(a, edge)

		for family, far := range addrs("172.16.0.1", "fd01::1") {
			edge.ping(c.ips()[family], whole(far, standard.mtu))
			c.pingFails(edge.ips()[family], tooBig(far, standard.mtu), whole(far, 3000))
			edge.ping(c.ips()[family], "-s 20000")

			for _, h := range []*host{a, c} {
				h.run("ip address add", far, "dev lo")
			}
			b.run("ip route add", far, "via", a.ips()[family])
			edge.startFlow(few(100), far, a).arrivesPerfectly()
			b.run("ip route add", far, "via", c.ips()[family], "table 100")
			b.run("ip", familyFlag(far), "rule add from", edge.ips()[family], "table 100")
			edge.startFlow(few(100), far, c).arrivesPerfectly()
			b.startFlow(few(100), far, a).arrivesPerfectly()
		}
	})
}
