package netns

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"ipoibd/ipoib"
)

// The topology is twoHosts.
func TestConnectedHostAndDatagramOnlyHost(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		a.up("--mode connected")
		b.up("--set cm.accept=0")

		// These come first, while a's kernel knows of no smaller path MTU.
		a.ping(b.ip4, "-M dont -s 9000")
		exchangeBulk(a, b)

		for _, ip := range b.ips() {
			a.pingFails(ip, tooBig(ip, jumboUDMTU), whole(ip, 9000))
			a.mentions(a.run("ip route get", ip), fmt.Sprint("mtu ", jumboUDMTU))
			a.ping(ip, whole(ip, jumboUDMTU))
			a.ping(ip, "-s 9000")
		}
		if told := a.counter("too_big"); told != 2 {
			t.Errorf("too_big is %d after two such pings", told)
		}
		exchangeBulk(a, b)
	})
}

// Each kind of host sits on each size of Ethernet, and all share one switch, which
// drops what is too long for the port that it would leave by.
//
//	9000 bytes: h1 connected, h2 datagram, h3 datagram-only
//	1500 bytes: h4 connected, h5 datagram, h6 datagram-only
func TestNoBlackHoleBetweenUnequalHosts(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		kinds := []string{"--mode connected", "--mode datagram", "--set cm.accept=0"}
		hosts, bridge := switchedHosts(t, jumbo, 2*len(kinds))
		for i, h := range hosts {
			if i >= len(kinds) {
				h.run("ip link set eth0 mtu", standard.mtu)
				bridge.run("ip link set", fmt.Sprint("port", i+1), "mtu", standard.mtu)
			}
			h.upAtFullSpeed(kinds[i%len(kinds)])
			h.routeGroups()
		}

		// Groups come first, so that no unicast has taught the senders of the others.
		for family := range groups {
			for _, sender := range hosts[:2] {
				sender.startGroupFlow(few(8000), family, hosts[2:]...).arrivesPerfectly()
			}
		}
		for _, from := range hosts {
			for _, to := range hosts {
				if from == to {
					continue
				}
				for _, ip := range to.ips() {
					from.startTransfer(to, ip, bulk/8, 0).arrivesWhole()
					for _, size := range []int{minIPv6MTU, jumboUDMTU, 60000} {
						from.pingOrBeTold(ip, size)
					}
				}
			}
		}
	})
}

// pingOrBeTold checks that a packet of the size arrives, at the latest once each
// end has been told of the smaller MTU toward the other.
func (h *host) pingOrBeTold(ip netip.Addr, size int) {
	h.t.Helper()
	const attempts = 3
	// A reply that is refused at the far end is only missed here, not reported.
	for range attempts - 1 {
		if h.reaches(ip, "-s", size-headerSize(ip))() == nil {
			return
		}
	}
	h.ping(ip, "-s", size-headerSize(ip))
}

// The topology is twoHosts.
func TestOperatorsMTUIsACeiling(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		d := a.up("--mtu 3000")
		b.up("--mode connected")
		holds := func(mtu int) {
			t.Helper()
			a.awaitMTU(mtu)
			for _, ip := range b.ips() {
				a.ping(ip, whole(ip, mtu))
			}
			if reported := a.status().MTU; reported != mtu {
				t.Errorf("status has MTU %d, and the kernel %d", reported, mtu)
			}
		}
		holdsInEachMode := func(mtus map[ipoib.Mode]int) {
			t.Helper()
			for _, mode := range []ipoib.Mode{connected, datagram} {
				a.setMode(mode)
				holds(mtus[mode])
			}
		}

		holds(3000)
		holdsInEachMode(map[ipoib.Mode]int{datagram: 3000, connected: 3000})

		a.run("ipoibd sysctl mtu=2000")
		holds(2000)

		a.run("ip link set ib0 mtu 1500")
		holds(1500)
		holdsInEachMode(map[ipoib.Mode]int{datagram: 1500, connected: 1500})

		a.run("ip link set ib0 mtu 9000")
		d.awaitOutput(fmt.Sprint("limit=", jumboUDMTU))
		holds(jumboUDMTU)
		holdsInEachMode(map[ipoib.Mode]int{datagram: jumboUDMTU, connected: 9000})

		a.mentions(a.try("ipoibd sysctl mtu=20000").stderr.String(), jumboUDMTU)
		holdsInEachMode(map[ipoib.Mode]int{datagram: jumboUDMTU, connected: 20000})

		a.try("ipoibd sysctl mtu=70000").refused(exitMisuse, connectedMTU)
		a.run("ipoibd sysctl mtu=0")
		holdsInEachMode(map[ipoib.Mode]int{datagram: jumboUDMTU, connected: connectedMTU})
	})
}

// The topology is twoHosts.
func TestUpAnswersTooLargeAnMTUWithTheLimit(t *testing.T) {
	t.Parallel()
	a, _ := twoHosts(t, jumbo)
	a.saveTunables("")
	printed := a.detach("--underlay eth0 --mtu 9000 --config", verbatim(a.tunableFile()))
	summary, notice, _ := strings.Cut(printed, "\n")
	a.mentions(summary, fmt.Sprint("MTU ", jumboUDMTU))
	a.mentions(notice, 9000, jumboUDMTU)
}

// The topology is twoHosts.
func TestMTUFollowsTheUnderlay(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		upAll([]*host{a, b}, "--mode", mode)
		exchangeBulk(a, b)
		for _, step := range [][2]int{{standard.mtu, standardUDMTU}, {jumbo.mtu, jumboUDMTU}} {
			b.run("ip link set eth0 mtu", step[0])
			eventually(t, func() error {
				got := b.status().DatagramMTU
				return expect(got == step[1], "the datagram MTU is %d on an underlay of %d", got, step[0])
			})
			exchangeBulk(a, b)
		}
	})
}
