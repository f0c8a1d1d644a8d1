//go:build lab

package lab

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

// TestEthernet has interfaces that are presented as Ethernet beside Linux's ib0.
func TestEthernet(t *testing.T) {
	guest := Guest{Options: "--fabric ib --hcas 5 --no-ipoib 1,2 --no-cm 3 --packages " +
		"containernetworking-plugins,dbus,dnsmasq-base,ipvsadm,isc-dhcp-client,network-manager,systemd"}
	shared := guest.Run(t, func(t *testing.T) {
		Shell(t, "modprobe -a ip_vs ip_vs_rr ipvlan; modprobe bonding max_bonds=0")
		linux := linuxMachine(t, 0, ipoib.Datagram)
		for _, part := range []struct {
			name string
			test func(*testing.T, *machine)
		}{{"Link", testEthernetLink}, {"DHCP", testDHCP}, {"Bond", testBond}, {"Pods", testPods}, {"TakeOver", testEthernetTakeOver}} {
			t.Run(part.name, func(t *testing.T) { part.test(t, linux) })
		}
	})
	checkEthernetOnTheWire(t, shared)
}

// addDaemon gives a machine an interface without addresses, until the test ends.
func (m *machine) addDaemon(t *testing.T, link, options string) *machine {
	t.Helper()
	added := &machine{netns: m.netns, link: link, v4: m.v4, v6: m.v6}
	Shell(t, "ipoibd up %s --netns %s --timeout 1m %s", link, m.netns, options)
	added.daemon = must(control.Find(m.netns, link))
	added.tidyUp(t)
	return added
}

const lidsFile = "lids"

func testEthernetLink(t *testing.T, linux *machine) {
	Shell(t, "labctl capture start /dev/shm/%s", wireFile)
	ours := daemonMachine(t, 2, "--device iblab3 --set cm.qp1=1 --set ats.publish=1 --ethernet")
	tun := daemonMachine(t, 3, "--device iblab2 --set ats.publish=1")
	for _, m := range []*machine{ours, tun} {
		m.ping(t, linux.v4)
		m.ping(t, linux.v6)
		linux.ip(t, "neighbour flush dev ib0")
		for _, ip := range append(m.addresses(), "239.1.1.1", "ff05::1:1") {
			linux.awaitReach(t, m, ip)
		}
		m.transfer(t, linux, linux.v4)
	}
	Shell(t, "labctl capture stop; cp /dev/shm/%s .; echo %d %d >%s", wireFile, ours.status(t).Port.LID, tun.status(t).Port.LID, lidsFile)

	t.Run("Resolve", func(t *testing.T) {
		wantPhrases(t, tun.run(t, "ipoibd resolve --sa %s", ours.v4), ours.status(t).Port.GID)
		wantPhrases(t, ours.run(t, "ipoibd flush; ipoibd resolve %s", linux.v6), linux.hardwareAddress(t).String())
	})
	t.Run("IPVS", func(t *testing.T) {
		const service = "10.0.0.100"
		tun.ip(t, "address add %s/32 dev lo", service)
		ours.ip(t, "address add %s/32 dev %s", service, ours.link)
		in := tun.listen(t, service)
		defer in.Close()
		ours.run(t, "ipvsadm -A -u %v -s rr; ipvsadm -a -u %[1]v -r %s -g", in.address, tun.v4)
		linux.awaitDelivery(t, in, smallDatagram)
	})

	l := ipLink{ours: ours, second: tun, linux: linux}
	l.behindOurs, l.behindLinux = ours.addEthernet(t, 1), linux.addEthernet(t, 2)
	t.Run("Routing", l.testRouting)
	t.Run("Groups", l.testGroups)
	t.Run("DuplicateAddress", l.testDuplicateAddress)
	t.Run("MTU", l.testMTU)
	linux.setMode(t, ipoib.Datagram)
}

func testEthernetTakeOver(t *testing.T, linux *machine) {
	node := linuxMachine(t, 4, ipoib.Datagram)
	awaitContact(t, node, linux)
	echoes := []func(){node.echoWith(t, linux, linux.v4), linux.echoWith(t, node, node.v6)}
	for _, step := range [][2]string{{"up ib4 --take-over --ethernet --timeout 1m", "link/ether"}, {"down ib4", "link/infiniband"}} {
		wantPhrases(t, node.run(t, "ipoibd %s >log 2>&1 || cat log; ip link show ib4", step[0]), step[1])
		for _, echo := range echoes {
			echo()
		}
	}
}

// checkEthernetOnTheWire holds what an Ethernet interface sent against what a TUN
// interface did for the same work.
func checkEthernetOnTheWire(t *testing.T, shared string) {
	t.Helper()
	lids, err := os.ReadFile(filepath.Join(shared, lidsFile))
	if InGuest() || errors.Is(err, fs.ErrNotExist) { // -run has left that part out
		return
	}
	check(t, err)
	fields := []string{
		"infiniband.rwh.etype", "arp.hw.type", "arp.hw.size", "arp.opcode", "ip.proto", "igmp.type",
		"ipv6.nxt", "icmpv6.type", "icmpv6.opt.type", "icmpv6.opt.length", "_ws.malformed",
	}
	capture := filepath.Join(shared, wireFile)
	ports := strings.Fields(string(lids))
	ethernet, tun := map[string]bool{}, map[string]bool{}
	sentBy := map[string]map[string]bool{ports[0]: ethernet, ports[1]: tun}
	// Linux's own nonce option has that length too.
	if leaked := tshark(t, capture, "icmpv6.opt.length == 1 && infiniband.lrh.slid in {"+strings.Join(ports, ",")+"}", "frame.number"); leaked != nil {
		t.Errorf("the frames %v have an option of Ethernet's length", leaked)
	}
	// A datagram that comes late draws "port unreachable", from either.
	for _, values := range tshark(t, capture, "!(icmpv6.type == 1)", append(fields, "infiniband.lrh.slid")...) {
		if sent := sentBy[values[len(fields)]]; sent != nil {
			for i, field := range fields {
				sent[field+"="+values[i]] = true
			}
		}
	}
	for _, expected := range []string{"arp.hw.size=20", "icmpv6.type=135", "icmpv6.type=136", "igmp.type=0x22"} {
		if !ethernet[expected] {
			t.Errorf("the capture lacks %s", expected)
		}
	}
	for value := range ethernet {
		if !tun[value] {
			t.Errorf("only the Ethernet interface sent %s", value)
		}
	}
}
