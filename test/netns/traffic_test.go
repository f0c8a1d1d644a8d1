package netns

import (
	"fmt"
	"testing"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

// The topology is twoHosts.
func TestTrafficInEachPairOfModes(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		underlays := []underlay{jumbo, {mtu: 1500, ipv6: true}}
		if !isEthernet(t) { // A host side cannot tell these from the first two.
			underlays = append(underlays, standard, underlay{mtu: 9000, ipv6: true})
		}
		for _, u := range underlays {
			for _, modes := range [][2]ipoib.Mode{{datagram, datagram}, {datagram, connected}, {connected, datagram}, {connected, connected}} {
				t.Run(fmt.Sprintf("%v/%s-%s", u, modes[0], modes[1]), func(t *testing.T) {
					t.Parallel()
					a, b := twoHosts(t, u)
					first := a.serve(raceBinary(), "ib0", a.usualOptions(), "--mode", modes[0])
					b.up("--mode", modes[1])
					first.ready()

					checkSending(a, b, modes[0], u)
					checkSending(b, a, modes[1], u)
					exchangeBulk(a, b)
					checkTransport(a, modes[0])
					checkTransport(b, modes[1])
				})
			}
		}
	})
}

// checkSending sends pings and datagrams as large as the mode allows.
func checkSending(from, to *host, mode ipoib.Mode, u underlay) {
	mtu := connectedMTU
	if mode == datagram {
		mtu = map[int]int{jumbo.mtu: jumboUDMTU, standard.mtu: minIPv6MTU}[u.mtu]
	}
	from.awaitMTU(mtu)
	from.awaitTransport(to.ip4, transportOf(mode))
	var flows []*flow
	for _, ip := range to.ips() {
		from.ping(ip, whole(ip, mtu))
		for _, size := range []int{stream.MinSize, mtu - headerSize(ip), 30000} {
			flows = append(flows, from.startFlow(stream.Spec{Size: size, Rate: 50, Count: 3}, ip, to))
		}
	}
	for _, f := range flows {
		f.arrivesPerfectly()
	}
}

// checkTransport makes sure that the bulk of the traffic went as the mode says.
func checkTransport(h *host, mode ipoib.Mode) {
	h.t.Helper()
	ud, rc := h.counter("tx_ud_packets"), h.counter("tx_rc_packets")
	if mode == datagram && rc > 0 || mode == connected && rc < ud {
		h.t.Errorf("%s sent %d packets over UD and %d over RC in %s mode", h.name, ud, rc, mode)
	}
}
