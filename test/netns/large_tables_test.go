package netns

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

// These tests give one host far more addresses, flows or groups than is usual, and
// check that traffic still passes. The topology is twoHosts.

// manyAddresses returns the first addresses of a prefix, after its own.
func manyAddresses(prefix string, count int) (ips []netip.Addr) {
	for ip := netip.MustParsePrefix(prefix).Addr().Next(); len(ips) < count; ip = ip.Next() {
		ips = append(ips, ip)
	}
	return ips
}

// The test has the machine to itself, as a starved receiver loses packets in any case.
func TestThousandsOfNewAddressesCostAStreamNothing(t *testing.T) {
	a, b := twoHosts(t, jumbo)
	upPlain([]*host{a, b})
	a.ping(b.ip4)
	before := len(a.status().Addresses)
	added := manyAddresses("10.80.0.0/16", 10000)
	var batch strings.Builder
	for _, ip := range added {
		fmt.Fprintln(&batch, "address add", ip, "dev ib0")
	}
	must(t, os.WriteFile(a.path("batch"), []byte(batch.String()), 0o600))

	paced := a.startFlow(stream.Spec{Size: 200, Rate: 2000}, b.ip4, b)
	a.run("ip -batch", verbatim(a.path("batch")))
	eventually(t, func() error {
		known := len(a.status().Addresses) - before
		return expect(known == len(added), "the daemon knows %d of the %d new addresses", known, len(added))
	})
	paced.arrivesPerfectly()
	b.run("ip route add 10.80.0.0/16 dev ib0")
	eventually(t, b.reaches(added[len(added)-1]))
}

func TestEveryFlowReachesItsGateway(t *testing.T) {
	const behind, batch = "10.80.0.0/16", 100
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upPlain([]*host{a, b})
	b.run("ip route add local", behind, "dev lo")
	a.run("ip route add", behind, "via", b.ip4)
	a.ping(b.ip4)
	neighbours := a.status().Neighbours

	at := freshPort(netip.IPv4Unspecified())
	sender, receiver := a.listenUDP(netip.AddrPort{}), b.listenUDP(at)
	payload := []byte{0}
	// Waiting for each batch keeps the TUN and the socket from overflowing.
	for ips := range slices.Chunk(manyAddresses(behind, 50000), batch) {
		for _, ip := range ips {
			_, err := sender.WriteToUDPAddrPort(payload, netip.AddrPortFrom(ip, at.Port()))
			must(t, err)
		}
		must(t, receiver.SetReadDeadline(time.Now().Add(patience)))
		for range ips {
			if _, err := receiver.Read(payload); err != nil {
				t.Fatalf("a datagram to %v or one of the next %d was lost: %v", ips[0], batch-1, err)
			}
		}
	}
	if now := a.status().Neighbours; now > neighbours {
		t.Errorf("flows through one gateway made %d neighbours of %d", now, neighbours)
	}
}

// Any user can fill the table of groups, and a neighbour solicitation needs a group.
func TestAFullGroupTableLeavesIPv6Working(t *testing.T) {
	const limit = 16
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	d := a.up(fmt.Sprint("--set mcast.max_groups=", limit))
	b.up()
	for _, group := range manyAddresses("239.1.0.0/16", 2*limit) {
		a.listenUDP(freshPort(group))
	}
	d.awaitOutput("raise mcast.max_groups")
	a.run("ipoibd flush") // It may have heard b announce itself.
	a.ping(b.ip6)
	// One of b's announcements would also answer the ping.
	const solicitedNode = "ff12:601b:ffff::1:ff00:2"
	if held := a.status().Groups; !slices.ContainsFunc(held, func(g ipoib.GroupStatus) bool { return g.MGID == solicitedNode }) {
		t.Errorf("b's solicited-node group found no room: %v", held)
	}
}
