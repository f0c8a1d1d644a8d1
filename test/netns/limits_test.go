package netns

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

// In this file a meets its limits, and the topology is twoHosts or threeHosts.

func TestAFullNeighbourTableKeepsThoseInUse(t *testing.T) {
	t.Parallel()
	a, b, c := threeHosts(t)
	a.up("--set neigh.max_entries=2 --set neigh.reachable_time=1h")
	upAll([]*host{b, c})
	a.ping(b.ip4)
	a.ping(b.ip6)

	if a.reaches(c.ip4)() == nil {
		t.Error("a has room for a third neighbour")
	}
	a.awaitCount("neighbour_limit")
	if p := a.peer(b.ip4); len(p.Addresses) != 2 {
		t.Errorf("b was evicted: %+v", p)
	}
	a.ping(b.ip4)

	a.run("ipoibd sysctl neigh.max_entries=3")
	a.ping(c.ip4)
}

func TestTheConnectionLimitLeavesAPeerOnUD(t *testing.T) {
	t.Parallel()
	// staysOnUD checks that packets of any size still pass, and that status says why.
	staysOnUD := func(from, to *host, reason string) {
		from.awaitTransport(to.ip4, "UD")
		eventually(from.t, func() error {
			p := from.peer(to.ip4)
			return expect(p.Transport == "UD" && strings.Contains(p.Reason, reason), "want UD because of %q: %+v", reason, p)
		})
		from.startTransfer(to, to.ip4, bulk, 0).arrivesWhole()
		from.ping(to.ip4, "-M dont -s 30000")
	}

	t.Run("opening", func(t *testing.T) {
		t.Parallel()
		a, b, c := threeHosts(t)
		a.up("--mode connected --set cm.max_connections=1")
		upAll([]*host{b, c})
		a.awaitTransport(b.ip4, "RC")
		staysOnUD(a, c, "cm.max_connections")
		a.awaitCount("connection_limit_reached")
		a.awaitTransport(b.ip4, "RC")

		a.run("ipoibd sysctl cm.max_connections=2")
		a.awaitTransport(c.ip4, "RC")
	})
	t.Run("accepting", func(t *testing.T) {
		t.Parallel()
		a, b, c := threeHosts(t)
		a.up("--set cm.max_connections=1")
		upAll([]*host{b, c}, "--mode connected")
		b.awaitTransport(a.ip4, "RC")
		staysOnUD(c, a, "too many connections")
		a.awaitCount("connection_limit_reached")
		b.awaitTransport(a.ip4, "RC")

		b.setMode(datagram)
		c.awaitTransport(a.ip4, "RC")
	})
}

func TestTheGroupLimitKeepsThoseJoined(t *testing.T) {
	const limit = 8
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	d := a.up(fmt.Sprint("--set mcast.max_groups=", limit))
	b.up()
	a.routeGroups()
	b.routeGroups()
	kept := freshPort(groups[0])
	socket := a.listenUDP(kept)
	a.awaitMembership(mgids[0], true)

	var last netip.AddrPort
	var lastSocket *net.UDPConn
	for n := range byte(limit) {
		last = freshPort(netip.AddrFrom4([4]byte{239, 9, 9, n}))
		lastSocket = a.listenUDP(last)
	}
	d.awaitOutput("raise mcast.max_groups")
	a.blast(netip.MustParseAddr("239.8.8.8"), 100, 100)
	a.awaitCount("group_limit")
	if held := a.status().Groups; len(held) != limit {
		t.Errorf("a holds %d groups: %v", len(held), held)
	}
	b.probe(kept, socket)
	a.ping(b.ip4)

	a.run("ipoibd sysctl mcast.max_groups=100")
	b.probe(last, lastSocket)
}

func TestWaitingPacketsAreBounded(t *testing.T) {
	t.Parallel()
	const size = 30000

	t.Run("for a peer", func(t *testing.T) {
		const limit = 128 << 10
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		stopped := upAll([]*host{a, b}, "--mode connected --set", fmt.Sprint("peer_queue_bytes=", limit))[1]
		a.awaitTransport(b.ip4, "RC")

		stopped.signal(syscall.SIGSTOP)
		stop := a.blast(b.ip4, size, 500)
		a.awaitCount("peer_queue_full")
		if p := a.peer(b.ip4); p.QueuedBytes > limit {
			t.Errorf("%d bytes wait for b", p.QueuedBytes)
		}
		stop()
		stopped.signal(syscall.SIGCONT)
		eventually(t, a.reaches(b.ip4))
	})
	t.Run("for a group", func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		upAll([]*host{a, b})
		a.routeGroups()
		b.routeGroups()
		group := freshPort(groups[0])
		socket := b.listenUDP(group)
		a.probe(group, socket)

		// The underlay holds what it is given, so the daemon's socket fills.
		a.run("tc qdisc add dev eth0 root tbf rate 1mbit burst 100kb limit 1000mb")
		stop := a.blast(groups[0], size, 500)
		a.awaitCount("group_queue_full")
		stop()
		a.run("tc qdisc delete dev eth0 root")
		eventually(t, a.reaches(b.ip4))
		group = freshPort(groups[0])
		a.probe(group, b.listenUDP(group))
	})
	t.Run("for a neighbour's answer", func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		a.up("--mode connected")
		stop := a.blast(b.ip4, size, 500)
		a.awaitCount("neighbour_queue_full")
		stop()
		b.up()
		eventually(t, a.reaches(b.ip4))
	})
}

func TestOneControlClientTooManyWaitsItsTurn(t *testing.T) {
	const limit, metrics = 128, "127.0.0.1:9791"
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b}, "--set metrics.listen="+metrics)
	before := a.resources()
	client, err := control.Find(a.namespace, "ib0")
	must(t, err)
	var monitors []*control.Stream
	for range limit {
		monitor, err := client.Monitor(t.Context(), []string{"event"})
		must(t, err)
		defer monitor.Close()
		monitors = append(monitors, monitor)
	}
	refusals := func() (count string) {
		_, rest, _ := strings.Cut(a.run("curl -sSf --noproxy *", metrics+"/metrics"), "\nipoibd_control_clients_refused_total{")
		return strings.Fields(rest)[1]
	}

	earlier, extra := refusals(), a.spawn("ipoibd mode connected")
	eventually(t, func() error { return expect(refusals() != earlier, "no client was turned away") })
	a.ping(b.ip4)
	if !extra.running() {
		t.Fatalf("%v did not wait: %s", extra, extra.output())
	}
	monitors[0].Close()
	must(t, extra.wait().failure())

	a.setMode(datagram)
	for _, monitor := range monitors {
		monitor.Close()
	}
	a.awaitNoLeak(before)
}

// The swept addresses are b's, but not on its ib0, so nobody answers for them. The
// test has the machine to itself.
func TestASweepHarmsNoNeighbour(t *testing.T) {
	const batch = 512
	for _, c := range []struct {
		swept         netip.Prefix
		size, entries int
	}{
		{netip.MustParsePrefix("10.1.0.0/16"), 16000, 16384}, // fills the queues' budget
		{netip.MustParsePrefix("10.1.0.0/20"), 100, 64},      // fills the neighbour table
		{netip.MustParsePrefix("fd00:1::/115"), 100, 16384},  // fills the table of groups
	} {
		t.Run(fmt.Sprintf("%v-%d-bytes", c.swept.Addr(), c.size), func(t *testing.T) {
			a, b := twoHosts(t, jumbo)
			d := upPlain([]*host{a, b}, "--mode connected --set", fmt.Sprint("neigh.max_entries=", c.entries))[0]
			b.run("ip route add local", c.swept, "dev lo")
			a.run("ip route add", c.swept, "dev ib0")
			// One of b's addresses is in use throughout, and the other is left alone.
			a.ping(b.ip6)
			a.awaitTransport(b.ip4, "RC")
			log := d.log()

			// Waiting for b after each batch keeps the TUN from shedding the sweep.
			pace := freshPort(b.ip4)
			sweeper, witness := a.listenUDP(netip.AddrPort{}), b.listenUDP(pace)
			payload, sent := make([]byte, c.size), 0
			for ip := c.swept.Addr(); c.swept.Contains(ip); ip = ip.Next() {
				_, err := sweeper.WriteToUDPAddrPort(payload, netip.AddrPortFrom(ip, markPort))
				must(t, err)
				if sent++; sent%batch == 0 {
					_, err = sweeper.WriteToUDPAddrPort(payload[:1], pace)
					must(t, err)
					must(t, witness.SetReadDeadline(time.Now().Add(patience)))
					_, err = witness.Read(payload)
					must(t, err)
				}
			}

			status, peak := a.status(), d.memory("VmHWM")
			t.Logf("%d neighbours, %d groups, %.1f MiB resident at the peak, %v of processor time an address",
				status.Neighbours, len(status.Groups), float64(peak)/1024, d.processorTime()/time.Duration(sent))
			if shed := status.Drops["neighbour_limit"] + status.Drops["unreachable"]; status.Neighbours > c.entries || shed == 0 {
				t.Errorf("the sweep met no limit, or passed one: %v", status.Drops)
			}
			if peak > residentLimit {
				t.Errorf("that is more than %d MiB", residentLimit>>10)
			}
			if !slices.ContainsFunc(status.Peers, func(p ipoib.PeerStatus) bool { return slices.Contains(p.Addresses, b.ip6) }) {
				t.Errorf("%v was evicted: %+v", b.ip6, status.Peers)
			}
			if now := d.log(); now != log {
				t.Errorf("the sweep was logged:\n%s", strings.TrimPrefix(now, log))
			}
			eventually(t, a.reaches(b.linkLocal().WithZone("ib0"))) // a new neighbour
		})
	}
}
