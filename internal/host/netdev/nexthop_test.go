package netdev

import (
	"fmt"
	"net/netip"
	"testing"

	"ipoibd/internal/nstest"
)

// routerWithThreeLinks returns ib0, on subnet 0, beside eth1 and eth2.
func routerWithThreeLinks(t testing.TB) *Link {
	nstest.Enter(t)
	sysctl(t, "ipv4/ip_forward", "1")
	sysctl(t, "ipv4/conf/all/rp_filter", "0")
	sysctl(t, "ipv4/conf/default/rp_filter", "0")
	sysctl(t, "ipv6/conf/all/forwarding", "1")
	preparedLink(t, "eth1", "10.0.1.1/24", "fd00:1::1/64")
	preparedLink(t, "eth2", "10.0.2.1/24", "fd00:2::1/64")
	l, _ := preparedLink(t, "ib0", "10.0.0.1/24", "10.0.0.5/24", "fd00::1/64", "fd00::5/64")
	return l
}

func wantHop(t *testing.T, l *Link, src, dst, want string) {
	t.Helper()
	l.Changed()
	hop, kind := l.NextHop(addr(src), addr(dst))
	if got := map[HopKind]string{NoHop: "none", Unicast: hop.String(), Broadcast: "broadcast"}[kind]; got != want {
		t.Errorf("from %s to %s: %s, want %s", src, dst, got, want)
	}
}

func TestNextHop(t *testing.T) {
	type path struct{ src, dst, want string }
	for name, c := range map[string]struct {
		setup []string
		paths []path
	}{
		"on the link": {nil, []path{
			{"10.0.0.1", "10.0.0.2", "10.0.0.2"}, {"fd00::1", "fd00::2", "fd00::2"}, {"fe80::1", "fe80::2", "fe80::2"},
			{"10.0.0.1", "0.0.0.0", "none"}, {"fd00::1", "::ffff:10.0.0.2", "none"},
		}},
		"no route at all": {nil, []path{{"10.0.0.1", "192.0.2.1", "192.0.2.1"}, {"fd00::1", "2001:db8::1", "2001:db8::1"}}},
		"broadcasts": {
			[]string{"address add 10.0.7.1/24 brd 10.0.7.77 dev ib0", "address add 10.0.8.0/31 dev ib0", "address add 10.0.1.2/24 dev ib0"},
			[]path{
				{"10.0.0.1", "10.0.0.255", "broadcast"}, {"0.0.0.0", "255.255.255.255", "broadcast"},
				{"10.0.7.1", "10.0.7.77", "broadcast"}, {"10.0.8.0", "10.0.8.1", "10.0.8.1"},
				{"10.0.1.2", "10.0.1.255", "broadcast"}, {"10.0.2.9", "10.0.0.255", "broadcast"},
			},
		},
		"default routes": {
			[]string{"route add default via 10.0.0.9", "-6 route add default via fe80::9 dev ib0"},
			[]path{
				{"10.0.0.1", "192.0.2.1", "10.0.0.9"}, {"fd00::1", "2001:db8::1", "fe80::9"},
				{"0.0.0.0", "192.0.2.1", "10.0.0.9"}, {"::", "2001:db8::1", "fe80::9"},
				{"10.0.1.1", "192.0.2.1", "10.0.0.9"}, {"10.0.0.1", "10.0.0.2", "10.0.0.2"},
				{"10.0.1.7", "192.0.2.1", "10.0.0.9"}, {"fd00:1::7", "2001:db8::1", "fe80::9"},
			},
		},
		"IPv6 gateway for IPv4": {
			[]string{"route add 192.0.2.0/24 via inet6 fe80::9 dev ib0"},
			[]path{{"10.0.0.1", "192.0.2.1", "fe80::9"}, {"10.0.1.7", "192.0.2.1", "fe80::9"}},
		},
		"source rules": {
			[]string{
				"route add default via 10.0.0.9", "route add default via 10.0.0.8 table 8",
				"rule add from 10.0.0.5 table 8", "rule add from 10.0.1.7 table 8",
				"-6 route add default via fd00::9", "-6 route add default via fd00::8 table 8",
				"-6 rule add from fd00::5 table 8", "-6 rule add from fd00:1::7 table 8",
			},
			[]path{
				{"10.0.0.1", "192.0.2.1", "10.0.0.9"}, {"10.0.0.5", "192.0.2.1", "10.0.0.8"}, {"10.0.1.7", "192.0.2.1", "10.0.0.8"},
				{"fd00::1", "2001:db8::1", "fd00::9"}, {"fd00::5", "2001:db8::1", "fd00::8"}, {"fd00:1::7", "2001:db8::1", "fd00::8"},
			},
		},
		"input rules": {
			[]string{
				"route add 192.0.2.0/24 via 10.0.0.9", "route add default via 10.0.0.8 table 8", "rule add iif eth2 table 8",
				"-6 route add 2001:db8::/64 via fd00::9", "-6 route add default via fd00::8 table 8", "-6 rule add iif eth2 table 8",
			},
			[]path{
				{"10.0.1.7", "192.0.2.1", "10.0.0.9"}, {"10.0.2.7", "192.0.2.1", "10.0.0.8"}, {"10.0.2.1", "192.0.2.1", "10.0.0.9"},
				{"fd00:1::7", "2001:db8::1", "fd00::9"}, {"fd00:2::7", "2001:db8::1", "fd00::8"},
				// Only by way of eth2 can these have come to us.
				{"10.0.1.7", "198.51.100.1", "10.0.0.8"}, {"fd00:99::7", "2001:db8:1::1", "fd00::8"},
			},
		},
		"sockets bound to the link": {
			[]string{
				"route add default via 10.0.1.9 metric 1", "route add default via 10.0.0.9 metric 2",
				"-6 route add default via fd00:1::9 metric 1", "-6 route add default via fd00::9 metric 2",
			},
			[]path{{"10.0.0.1", "192.0.2.1", "10.0.0.9"}, {"fd00::1", "2001:db8::1", "fd00::9"}},
		},
		"output rules": {
			[]string{"route add default via 10.0.0.8 table 8", "rule add oif ib0 table 8", "route add blackhole default"},
			[]path{{"10.0.0.1", "192.0.2.1", "10.0.0.8"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := routerWithThreeLinks(t)
			ip(t, c.setup...)
			for _, p := range c.paths {
				wantHop(t, l, p.src, p.dst, p.want)
			}
		})
	}
}

func TestMultipath(t *testing.T) {
	l := routerWithThreeLinks(t)
	ip(t, "route add default table 8 nexthop via 10.0.1.9 nexthop via 10.0.0.8 nexthop via 10.0.0.9",
		"-6 route add default table 8 nexthop via fd00:1::9 nexthop via fd00::8 nexthop via fd00::9",
		"rule add from 10.0.0.0/16 table 8", "-6 rule add from fd00::/16 table 8")
	l.Changed()
	for _, c := range []struct{ src, dst, gateway string }{
		{"10.0.2.1", "192.0.2.", "10.0.0."}, {"10.0.2.7", "192.0.2.", "10.0.0."},
		{"fd00:2::1", "2001:db8::", "fd00::"}, {"fd00:2::7", "2001:db8::", "fd00::"},
	} {
		used := map[string]int{}
		for i := range 100 {
			hop, _ := l.NextHop(addr(c.src), addr(fmt.Sprint(c.dst, i+1)))
			used[hop.String()]++
		}
		if len(used) != 2 || used[c.gateway+"8"] == 0 || used[c.gateway+"9"] == 0 {
			t.Errorf("from %s: %v, want both gateways on the link and no other", c.src, used)
		}
	}
}

func TestNextHopFollowsChanges(t *testing.T) {
	l := routerWithThreeLinks(t)
	for _, step := range []struct{ command, want string }{
		{"route add default via 10.0.0.9", "10.0.0.9"},
		{"route replace default via 10.0.0.8", "10.0.0.8"},
		{"nexthop add id 1 via 10.0.0.7 dev ib0", "10.0.0.8"},
		{"route add default nhid 1 table 8", "10.0.0.8"},
		{"rule add table 8", "10.0.0.7"},
		{"nexthop replace id 1 via 10.0.0.6 dev ib0", "10.0.0.6"},
		{"nexthop delete id 1", "10.0.0.8"}, // takes its route along, unannounced
	} {
		ip(t, step.command)
		wantHop(t, l, "10.0.0.1", "192.0.2.1", step.want)
	}
}

func TestHitsDoNotAllocate(t *testing.T) {
	l := routerWithThreeLinks(t)
	src, a, b := addr("10.0.0.1"), addr("10.0.0.2"), addr("10.0.0.3")
	n := testing.AllocsPerRun(100, func() {
		l.NextHop(src, a)
		l.NextHop(src, a)
		l.NextHop(src, b)
	})
	if n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func numbered(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}) }

func TestSweepKeepsBusyFlowsAndBoundsTheCache(t *testing.T) {
	var c hopCache
	busy := flow{dst: addr("10.0.0.2")}
	c.put(busy, hop{busy.dst, Unicast})
	for i := range 1 << 16 {
		c.put(flow{dst: numbered(i)}, hop{})
		if i%1000 > 0 {
			continue
		}
		if h, _ := c.get(busy); h.addr != busy.dst || len(c.young)+len(c.old) > 2*hopsPerGeneration {
			t.Fatalf("after %d addresses: hop %v, %d and %d entries", i, h, len(c.young), len(c.old))
		}
	}
}

func BenchmarkNextHop(b *testing.B) {
	for _, destinations := range []int{1, 4000, 1 << 16} {
		b.Run(fmt.Sprint(destinations), func(b *testing.B) {
			nstest.Enter(b)
			l, _ := preparedLink(b, "ib0", "10.0.0.1/8")
			src := addr("10.0.0.1")
			for i := 0; b.Loop(); i++ {
				l.NextHop(src, numbered(i%destinations))
			}
		})
	}
}
