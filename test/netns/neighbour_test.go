package netns

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"ipoibd/ipoib"
)

// The topology is threeHosts. The test has the machine to itself, as it is timed.
func TestAThirdHostFollowsAMovedAddress(t *testing.T) {
	onBothSides(t, func(t *testing.T) {
		for _, mode := range []ipoib.Mode{datagram, connected} {
			t.Run(string(mode), func(t *testing.T) {
				a, b, c := threeHosts(t)
				upAll([]*host{a, b, c}, "--mode", mode)
				for _, floating := range addrs("10.0.0.100", "fd00::100") {
					b.addAddress("ib0", floating)
					b.awaitDAD()
					a.awaitTransport(floating, transportOf(mode))
					for _, move := range [][2]*host{{b, c}, {c, b}} {
						from, to := move[0], move[1]
						from.run("ip address delete", subnetOf(floating), "dev ib0")
						to.addAddress("ib0", floating)
						to.awaitDAD()
						service := freshPort(floating)
						socket := to.listenUDP(netip.AddrPortFrom(netip.IPv6Unspecified(), service.Port()))
						if took := a.probe(service, socket); took > time.Second {
							t.Errorf("a took %v to follow %v from %s to %s", took, floating, from.name, to.name)
						}
					}
				}
			})
		}
	})
}

// duplicateOf is the link address that status gives as the rival for an address.
func (h *host) duplicateOf(ip netip.Addr) string {
	h.t.Helper()
	for _, a := range h.status().Addresses {
		if a.Address.Addr() == ip {
			return a.DuplicateOf
		}
	}
	return ""
}

// The topology is threeHosts, and c takes b's addresses.
func TestADuplicateAddressIsReported(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		a, b, c := threeHosts(t)
		latecomer := upAll([]*host{a, b, c})[2]
		owner := b.status().LinkAddress

		for _, ip := range b.ips() {
			c.addAddress("ib0", ip)
			latecomer.awaitOutput(fmt.Sprint("ip=", ip))
			if rival := c.duplicateOf(ip); rival != owner {
				t.Errorf("status names %q as the other holder of %v, want %s", rival, ip, owner)
			}
		}
		c.mentions(latecomer.log(), "duplicate address")
		c.mentions(c.run("ipoibd status"), "DUPLICATE")

		// Duplicate address detection leaves an IPv6 address with its first holder.
		a.startFlow(few(100), b.ip6, b).arrivesPerfectly()

		for _, ip := range b.ips() {
			b.run("ip address delete", subnetOf(ip), "dev ib0")
		}
		for _, ip := range b.ips() {
			eventually(t, func() error { return expect(c.duplicateOf(ip) == "", "%v is still reported as a duplicate", ip) })
			if isEthernet(t) && ip.Is6() { // The kernel does not try DAD again.
				c.mentions(c.run("ip -6 address show dadfailed"), ip)
				continue
			}
			service := freshPort(ip)
			a.probe(service, c.listenUDP(service))
		}
	})
}

// The topology is twoHosts.
func TestSenderHearsOfADeadNeighbour(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		a.up("--mode", mode, "--set neigh.reachable_time=300ms --set neigh.retrans_time=300ms")
		doomed := b.up("--mode", mode)
		if isEthernet(t) {
			for _, table := range []string{"net/ipv4/neigh/ib0/", "net/ipv6/neigh/ib0/"} {
				a.sysctl(table+"base_reachable_time_ms", "300")
				a.sysctl(table+"retrans_time_ms", "300")
				a.sysctl(table+"delay_first_probe_time", "1")
			}
		}

		for _, nobody := range addrs("10.0.0.99", "fd00::99") {
			a.pingFails(nobody, unreachable(nobody))
		}
		if dropped := a.counter("unreachable"); dropped != 2 && !isEthernet(t) {
			t.Errorf("unreachable is %d after two such pings", dropped)
		}

		for _, ip := range b.ips() {
			a.awaitTransport(ip, transportOf(mode))
		}
		doomed.kill()
		var pings []*process
		for _, ip := range b.ips() {
			pings = append(pings, a.spawn("ping -n -i 0.2", ip))
		}
		for family, ping := range pings {
			ping.awaitOutput(unreachable(b.ips()[family]))
		}

		b.up("--mode", mode)
		for _, ip := range b.ips() {
			eventually(t, a.reaches(ip))
		}
	})
}

// The topology is twoHosts.
func TestUnusedNeighboursAreForgotten(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		a.up("--set neigh.reachable_time=200ms --set neigh.stale_time=200ms")
		b.up()
		for range 2 {
			for _, ip := range b.ips() {
				a.ping(ip)
			}
			eventually(t, func() error {
				left := a.status().Neighbours
				return expect(left == 0, "a still has %d neighbours", left)
			})
		}
	})
}
