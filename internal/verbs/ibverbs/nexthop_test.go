package ibverbs

import (
	"errors"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"ipoibd/internal/nstest"
)

// The kernel knows the neighbours 192.0.2.2 and fd00::2, and nobody else answers.
const cabledLinks = `link add eth0 type veth peer name eth1
address add 192.0.2.1/24 dev eth0
address add fd00::1/64 dev eth0 nodad
address add fe80::1/64 dev eth0 nodad
link set eth0 up
link set eth1 up
neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev eth0 nud stale
neighbour add fd00::2 lladdr 02:00:00:00:00:02 dev eth0 nud stale
route add 198.51.100.0/24 via 192.0.2.2
route add 203.0.113.0/24 via 192.0.2.9
`

func TestNextHops(t *testing.T) {
	nstest.Enter(t)
	ip := exec.CommandContext(t.Context(), "ip", "-batch", "-")
	ip.Stdin = strings.NewReader(cabledLinks)
	if out, err := ip.CombinedOutput(); err != nil {
		nstest.Unavailable(t, "cannot make links: %v: %s", err, out)
	}
	link, now := findEthernet("eth0").index, time.Unix(100, 0)
	for _, c := range []struct {
		from, to string
		want     error
		state    int
	}{
		{"192.0.2.1", "192.0.2.2", nil, netlink.NUD_STALE},
		{"192.0.2.1", "198.51.100.1", nil, netlink.NUD_STALE},
		{"192.0.2.1", "192.0.2.3", errSilentHop, netlink.NUD_INCOMPLETE},
		{"192.0.2.1", "203.0.113.1", errSilentHop, netlink.NUD_INCOMPLETE},
		{"fd00::1", "fd00::2", nil, netlink.NUD_STALE},
		{"fd00::1", "fd00::3", errSilentHop, netlink.NUD_INCOMPLETE},
		{"fe80::1", "fe80::3", errSilentHop, netlink.NUD_INCOMPLETE},
	} {
		from, to := netip.MustParseAddr(c.from), netip.MustParseAddr(c.to)
		var first, second nextHops
		if err := first.check(link, from, to, now); !errors.Is(err, c.want) || first.pausedUntil.IsZero() != (err == nil) {
			t.Errorf("%s: got %v, and a pause until %v", to, err, first.pausedUntil)
		}
		if err := second.check(link, from, to, now); !errors.Is(err, c.want) || !second.pausedUntil.IsZero() {
			t.Errorf("%s: a retry got %v, and a pause until %v", to, err, second.pausedUntil)
		}
		if hop, _ := routeTo(link, from, to); neighbourState(hop) != c.state || listedState(hop) != c.state {
			t.Errorf("%s: the state is %#x, and listed as %#x", to, neighbourState(hop), listedState(hop))
		}
	}

	self, hops := netip.MustParseAddr("192.0.2.1"), nextHops{pausedUntil: now.Add(1)}
	if err := hops.check(link, self, netip.MustParseAddr("192.0.2.4"), now); err == nil || hops.pausedUntil != now.Add(1) {
		t.Errorf("in a pause, got %v and another until %v", err, hops.pausedUntil)
	}
	if err := hops.check(link, self, self, now); err != nil {
		t.Errorf("to itself: %v", err)
	}
}
