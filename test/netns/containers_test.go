package netns

import (
	"fmt"
	"net/netip"
	"testing"

	"ipoibd/ipoib"
)

// container makes a host whose ib0, with the nth addresses, is served from h.
func (h *host) container(n int, options ...any) *host {
	h.t.Helper()
	c := newHost(h.t, fmt.Sprint("container", n))
	c.number(n)
	h.serve(raceBinary(), "ib0", "--netns", c.namespace, "--address", subnetOf(c.ip4), "--address", subnetOf(c.ip6), options).ready()
	return c
}

//	container1: ib0 --- daemon \
//	                            machine, with only lo
//
// container2: ib0 --- daemon /
func TestTwoContainersOnOneMachine(t *testing.T) {
	t.Parallel()
	machine := newHost(t, "machine")
	one, two := machine.container(1), machine.container(2)
	if machine.link("ib0") != nil || one.run("ss -Hlnu") != "" {
		t.Errorf("want the interface in the container and the adapter outside; the machine has:\n%s", machine.traces())
	}
	one.ping(two.linkLocal().WithZone("ib0"))
	exchangeBulk(one, two)

	// A daemon takes orders from either namespace.
	machine.try("ipoibd mode connected").refused(exitFailed, "--netns")
	machine.run("ipoibd mode connected --netns", one.namespace)
	two.setMode(connected)
	one.awaitTransport(two.ip4, "RC")
	two.awaitTransport(one.ip4, "RC")
	exchangeBulk(one, two)
}

// container3: ib0 --- daemon on a: eth0 ---- eth0 b: ib0
func TestContainerReachesAnotherMachine(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		c := a.container(3, "--underlay eth0 --mode", mode)
		b.up("--mode", mode)
		c.awaitTransport(b.ip4, transportOf(mode))
		exchangeBulk(c, b)

		// Memberships are the container's, and the underlay's groups the machine's.
		b.routeGroups()
		for family := range groups {
			b.startGroupFlow(few(8000), family, c).arrivesPerfectly()
		}
	})
}

// The topology is twoHosts, with a second underlay address and interface on each.
func TestSeveralInterfacesOnOneHost(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b})
	a.try("ipoibd up ib0.8001 --underlay eth0 --config", verbatim(a.tunableFile())).refused(exitFailed, "underlay address of its own")
	if a.link("ib0.8001") != nil {
		t.Error("the refused interface was left behind")
	}

	// A name implies its partition, and the top bit of a P_Key does not count.
	a.addAddress("eth0", jumbo.address(11))
	a.serve(raceBinary(), "ib0.8001", "--underlay", jumbo.address(11), "--address 10.1.0.1/24 --address fd01::1/64").ready()
	b.addAddress("eth0", jumbo.address(12))
	b.serve(raceBinary(), "ib1", "--pkey 1 --underlay", jumbo.address(12), "--address 10.1.0.2/24 --address fd01::2/64").ready()

	a.try("ipoibd mode connected").refused(exitFailed, "ib0, ib0.8001")
	a.run("ipoibd mode ib0.8001 connected")
	for _, ip := range append(addrs("10.1.0.2", "fd01::2"), b.ips()...) {
		a.startTransfer(b, ip, bulk, 0).arrivesWhole()
	}
	for name, transport := range map[string]string{"ib0": "UD", "ib0.8001": "RC"} {
		if peers := a.status(name).Peers; len(peers) != 1 || peers[0].Transport != transport {
			t.Errorf("%s should have one peer, on %s: %+v", name, transport, peers)
		}
	}
}

// The topology is threeHosts, all in one IP subnet, with c in another partition.
// They list each other as peers, so that their packets do reach the wrong adapter.
func TestTrafficNeverCrossesPartitions(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, b, c := threeHosts(t)
		options := []any{"--mode", mode, "--set neigh.retrans_time=300ms --peer", a.underlay, "--peer", b.underlay, "--peer", c.underlay}
		upAll([]*host{a, b}, "--pkey 0x8001", options)
		c.up("--pkey 0x8002", options)

		for family := range a.ips() {
			eventually(t, a.reaches(b.ips()[family]))
			a.pingFails(c.ips()[family], unreachable(c.ips()[family]))
			c.pingFails(a.ips()[family], unreachable(a.ips()[family]))
		}
		to := freshPort(netip.MustParseAddr("10.0.0.255"))
		a.startFlowTo(few(100), to, b.listenUDP(netip.AddrPortFrom(netip.IPv4Unspecified(), to.Port()))).arrivesPerfectly()

		if s := c.status(); s.Counters["rx_bytes"] != 0 || len(s.Peers) != 0 || s.Drops["wrong_pkey"] == 0 {
			t.Errorf("c should have dropped all that it heard: counters %v, drops %v, peers %v", s.Counters, s.Drops, s.Peers)
		}
	})
}
