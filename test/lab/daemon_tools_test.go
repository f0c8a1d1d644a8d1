//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

const monitorFile = "monitor.pcap"

// TestDaemonPair has two daemons on hosts with ib_cm loaded.
func TestDaemonPair(t *testing.T) {
	shared := SharedSubnet.Run(t, func(t *testing.T) {
		a, b := daemonMachine(t, 2, "--device iblab3"), daemonMachine(t, 3, "--device iblab2")
		t.Run("Monitor", func(t *testing.T) { testMonitor(t, a, b) })
		t.Run("Speed", func(t *testing.T) { testSpeedShown(t, a, "iblab3") })
		t.Run("HostMonitor", testHostMonitor)
		t.Run("Transports", func(t *testing.T) {
			captureSubnet(t)
			for _, mode := range bothModes {
				for _, pair := range [][2]*machine{{a, b}, {b, a}} {
					pair[0].setMode(t, mode)
					pair[0].awaitTransport(t, pair[1], transportOf(mode))
					pair[0].expectTransport(t, pair[1], transportOf(mode), 0xffff)
				}
			}
			a.ping(t, "-M do -s 65000 "+b.v6)
		})
		t.Run("TwentySwitches", func(t *testing.T) { testSwitches(t, a, b) })
		t.Run("Resolve", func(t *testing.T) { testResolve(t, a, b) })
		t.Run("TwoOnOnePort", func(t *testing.T) { testTwoOnOnePort(t, a, b) })
	})
	checkTransports(t, shared)
	checkMonitorFile(t, shared)
}

func testSpeedShown(t *testing.T, m *machine, adapter string) {
	gbps, _, _ := strings.Cut(Shell(t, "cat /sys/class/infiniband/%s/ports/1/rate", adapter), " ")
	if got := Shell(t, "ip netns exec %s cat /sys/class/net/%s/speed", m.netns, m.link); got != gbps+"000" {
		t.Errorf("the port has %s Gb/s, and the interface shows %s Mb/s", gbps, got)
	}
}

func testSwitches(t *testing.T, a, b *machine) {
	const (
		switches = 20
		between  = 100 // datagrams at the least
	)
	a.setMode(t, ipoib.Connected)
	b.setMode(t, ipoib.Connected)
	awaitContact(t, a, b)
	before := a.status(t).Counters["mode_switches"]
	finish := a.startStream(t, b, b.v4, stream.Spec{Size: 1200, Rate: 500})
	for n := range switches {
		mode := bothModes[n%2]
		a.setMode(t, mode)
		counter := "tx_" + strings.ToLower(transportOf(mode)) + "_packets"
		start := a.status(t).Counters[counter]
		eventually(t, counter+" to grow", func() bool { return a.status(t).Counters[counter] >= start+between })
	}
	t.Log(finish())
	if got := a.status(t).Counters["mode_switches"] - before; got != switches {
		t.Errorf("counted %d switches", got)
	}
}

// testMonitor needs daemons that have not met.
func testMonitor(t *testing.T, a, b *machine) {
	view := a.background(t, "ipoibd monitor")
	file := a.background(t, "ipoibd monitor --data -w /dev/shm/%s", monitorFile)
	view.await(t, "onitoring")
	file.await(t, "onitoring")

	b.awaitReach(t, a, "239.1.2.3")
	a.setMode(t, ipoib.Connected)
	a.awaitTransport(t, b, "RC")
	a.ping(t, b.v4)
	a.setMode(t, ipoib.Datagram)
	view.await(t, "DREP")
	rest := view.output()
	for _, phrase := range []string{
		"SubnAdmSet MCMemberRecord ff12:401b:ffff::f01:203", "SubnAdmGetResp MCMemberRecord ff12:401b:ffff::f01:203",
		"SubnAdmGet PathRecord to fe80::200:0:0:301", "SubnAdmGetResp PathRecord to fe80::200:0:0:301",
		" REQ ", " REP ", " RTU ", " DREQ ", " DREP ",
	} {
		var found bool
		if _, rest, found = strings.Cut(rest, phrase); !found {
			t.Fatalf("monitor did not show %q in its turn", phrase)
		}
	}
	// A round trip later, the other monitor has had the last of them too.
	a.ping(t, b.v4)
	file.stop()
	Shell(t, "cp /dev/shm/%s .", monitorFile)
}

func checkMonitorFile(t *testing.T, shared string) {
	if InGuest() {
		return
	}
	decoded := fmt.Sprint(tshark(t, filepath.Join(shared, monitorFile), "infiniband", "_ws.col.Info"))
	wantPhrases(t, decoded, "SubnAdmSet(MCMemberRecord)", "SubnAdmGetResp(PathRecord)", "ConnectRequest", "ConnectReply",
		"ReadyToUse", "DisconnectRequest", "DisconnectReply", "Echo (ping) request", "Echo (ping) reply")
	if strings.Contains(decoded, "Malformed") {
		t.Errorf("tshark finds fault with the monitor's file: %s", decoded)
	}
}

func (m *machine) resolve(t *testing.T, arguments string) (r ipoib.Resolution) {
	t.Helper()
	check(t, json.Unmarshal([]byte(m.run(t, "ipoibd resolve --json %s", arguments)), &r))
	return r
}

func testResolve(t *testing.T, a, b *machine) {
	owner := b.status(t)
	wantOwner := func(r ipoib.Resolution, source string, qpn uint32) {
		t.Helper()
		if r.Source != source || r.GID != "fe80::200:0:0:301" || r.QPN != qpn ||
			fmt.Sprintf("%#x", r.Path.DLID) != portAttribute(2, "lid") || r.Path.PKey != 0xffff {
			t.Errorf("from the %s: %+v", source, r)
		}
	}
	b.ip(t, "address add 10.0.0.33/24 dev %s", b.link)
	wantOwner(a.resolve(t, "10.0.0.33"), "link", owner.QPN)
	wantOwner(a.resolve(t, "10.0.0.33"), "table", owner.QPN)
	if output, err := a.try("ipoibd resolve --sa %s", b.v4); err == nil || !strings.Contains(output, "must publish") {
		t.Errorf("an address that is not published gave %v: %s", err, output)
	}

	awaitRecords := func(count int) (records string) {
		t.Helper()
		eventually(t, fmt.Sprint(count, " service records"), func() bool {
			records = Shell(t, "saquery -C iblab0 -S")
			return strings.Count(records, "DAPL Address Translation Service") == count
		})
		return records
	}
	b.run(t, "ipoibd sysctl ats.publish=1")
	first := serviceRecord(awaitRecords(3), "0x10000ce100415453")
	for field, want := range map[string]string{
		"ServiceGID": "fe80::200:0:0:301", "ServiceP_Key": "0xFFFF", "ServiceLease": "0xFFFFFFFF",
		"ServiceData8.12": "0x0", "ServiceData8.13": "0xA", "ServiceData8.14": "0x0", "ServiceData8.15": "0x0", "ServiceData8.16": "0x3",
	} {
		if first[field] != want {
			t.Errorf("saquery gives %s as %q, want %s: %v", field, first[field], want, first)
		}
	}
	wantOwner(a.resolve(t, "--sa "+b.v4), "sa", 0)
	wantOwner(a.resolve(t, "--sa "+b.v6), "sa", 0)

	b.ip(t, "address delete 10.0.0.33/24 dev %s", b.link)
	awaitRecords(2)
	Shell(t, "labctl sm restart")
	awaitRecords(2)
	b.run(t, "ipoibd sysctl ats.publish=0")
	awaitRecords(0)

	leaver := daemonMachine(t, 4, "--device iblab0 --set ats.publish=1")
	awaitRecords(2)
	leaver.run(t, "ipoibd down")
	awaitRecords(0)
}

// serviceRecord picks one record out of saquery's lines of "field....value".
func serviceRecord(dump, id string) map[string]string {
	fields := map[string]string{}
	for record := range strings.SplitSeq(dump, "ServiceRecord dump:") {
		for line := range strings.Lines(record) {
			if name, value, ok := strings.Cut(strings.TrimSpace(line), ".."); ok && strings.Contains(record, id) {
				fields[name] = strings.TrimLeft(value, ".")
			}
		}
	}
	return fields
}

// testTwoOnOnePort adds a second container to a's port.
func testTwoOnOnePort(t *testing.T, a, remote *machine) {
	second := daemonMachine(t, 5, "--device iblab3 --mode connected")
	for _, other := range []*machine{a, remote} {
		second.ping(t, other.v4)
		awaitContact(t, second, other)
		second.awaitTransport(t, other, "RC")
		second.transfer(t, other, other.v6)
		other.awaitReach(t, second, "239.1.2.3")
	}
	eventually(t, "each to have a link-local address of its own", func() bool {
		return second.linkLocal(t) != "" && second.linkLocal(t) != a.linkLocal(t)
	})

	// The subnet administrator keeps one membership for the two.
	for _, group := range []string{"10.0.0.255", "ff02::1"} {
		remote.awaitReach(t, a, group)
		defer remote.startStream(t, a, group, stream.Spec{Size: smallDatagram, Rate: 50})()
	}
	second.run(t, "ipoibd down")
	remote.run(t, "ipoibd flush")
	remote.ping(t, a.v4)
}

func (m *machine) linkLocal(t *testing.T) string {
	t.Helper()
	for _, a := range m.status(t).Addresses {
		if a.Address.Addr().IsLinkLocalUnicast() && a.DuplicateOf == "" {
			return a.Address.Addr().String()
		}
	}
	return ""
}
