package netns

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"ipoibd/ipoib"
)

// The topology is twoHosts throughout this file.

func TestResolveAndFlush(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	b.up()
	a.up("--set neigh.retrans_time=400ms")
	far := b.status()

	for _, ip := range b.ips() {
		a.run("ipoibd flush")
		if left := a.status().Neighbours; left != 0 {
			t.Errorf("%d neighbours outlasted the flush", left)
		}
		for _, source := range []string{"link", "table"} {
			r := decode[ipoib.Resolution](t, a.run("ipoibd resolve --json", ip))
			if r.IP != ip || r.Source != source || r.GID != far.Port.GID || r.QPN != far.QPN || r.LinkAddress != far.LinkAddress ||
				r.Path.DGID != far.Port.GID || r.Path.PKey != far.PKey {
				t.Errorf("want %v from the %s, at %s; got %+v", ip, source, far.LinkAddress, r)
			}
		}
		a.mentions(a.run("ipoibd resolve ib0", ip), far.Port.GID, fmt.Sprintf("0x%06x", far.QPN))
	}
	a.mentions(a.run("ipoibd resolve", a.ip4), "own address")
	a.try("ipoibd resolve 10.0.0.99").refused(exitFailed, "nobody", "10.0.0.99")
	a.try("ipoibd resolve --sa", b.ip4).refused(exitFailed, "InfiniBand")
}

func TestFlushUnderLoadLosesNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		upAll([]*host{a, b}, "--mode", mode)
		flows := []*flow{a.startFlow(steady, b.ip4, b), a.startFlow(steady, b.ip6, b)}
		for range 5 {
			a.awaitTransport(b.ip4, transportOf(mode))
			a.run("ipoibd flush")
		}
		for _, f := range flows {
			f.arrivesPerfectly()
		}
	})
}

func TestMonitorShowsASwitch(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b})
	file := a.path("monitor.pcap")
	text, records, capture := a.spawn("ipoibd monitor"), b.spawn("ipoibd monitor --class cm --json"), a.spawn("ipoibd monitor --data -w", verbatim(file))
	for _, monitor := range []*process{text, records, capture} {
		monitor.awaitOutput("monitoring ib0")
	}

	a.ping(b.ip4)
	a.setMode(connected)
	a.ping(b.ip6, whole(b.ip6, connectedMTU))
	a.setMode(datagram)
	b.awaitQueuePairs(1)
	for _, monitor := range []*process{text, records} {
		monitor.awaitOutput("DREP")
	}
	for _, monitor := range []*process{text, records, capture} {
		monitor.signal(syscall.SIGINT)
		must(t, monitor.wait().failure())
	}

	a.mentions(text.stdout.String(), "cm tx", " REQ ", " REP ", " RTU ", " DREQ ", "mode switched")

	var heard []string
	for line := range strings.Lines(records.stdout.String()) {
		record := decode[ipoib.Record](t, line)
		heard = append(heard, record.Direction+" "+strings.Fields(record.Summary)[0])
	}
	if want := []string{"rx REQ", "tx REP", "rx RTU", "rx DREQ", "tx DREP"}; !isSubsequence(want, heard) {
		t.Errorf("b's monitor has %q, want %q", heard, want)
	}

	frames := a.dissect(file)
	if got, want := kindsOf(frames), []string{"REQ", "REP", "RTU", "RC first", "RC last", "DREQ", "DREP"}; !isSubsequence(want, got) {
		t.Errorf("the capture has %q, want %q among them", got, want)
	}
	if !slices.ContainsFunc(frames, func(f frame) bool { return slices.Contains(f.protocols, "icmp") }) {
		t.Error("tshark found no ping in the capture")
	}
	a.checkICRCs(file, len(frames))
}

// isSubsequence allows for the repeats that a slow machine causes.
func isSubsequence(want, got []string) bool {
	for _, s := range got {
		if len(want) > 0 && want[0] == s {
			want = want[1:]
		}
	}
	return len(want) == 0
}

func TestSysctlOnALiveDaemon(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	a.saveTunables("net.ipoib.default.mode = connected\nnet.ipoib.ib0.mtu = 9000\n")
	a.up("--mode datagram")
	b.up()
	a.ping(b.ip4)

	// At the start an option beats the file, and the file beats the default.
	a.mentions(a.run("ipoibd sysctl -a"), "net.ipoib.ib0.mode = datagram\n", "net.ipoib.ib0.mtu = 9000\n", "net.ipoib.ib0.cm.accept = 1\n")

	a.mentions(a.run("ipoibd sysctl net.ipoib.ib0.mode=connected"), "net.ipoib.ib0.mode = connected\n")
	if peer := a.peer(b.ip4); peer.Transport != "RC" || a.mtu() != 9000 {
		t.Errorf("sysctl returned before the switch was done: MTU %d, peer %+v", a.mtu(), peer)
	}

	// Settings apply together or not at all.
	a.try("ipoibd sysctl mode=datagram soft.peers=2001:db8::2").refused(exitFailed, "2001:db8::2")
	a.try("ipoibd sysctl mode=datagram pkey=0x8001").refused(exitFailed, "pkey", "start")
	if mode := a.run("ipoibd sysctl -n mode"); mode != "connected\n" {
		t.Errorf("the mode is %q after refused settings", mode)
	}

	a.run("ipoibd sysctl mode=datagram mtu=2000")
	a.awaitMTU(2000)
	a.run("ipoibd sysctl -p")
	a.awaitMode(connected)
	a.awaitMTU(9000)
}

func TestMetricsFollowTheLink(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b}, "--set neigh.retrans_time=300ms")
	if listeners := a.run("ss -Hlnt"); listeners != "" {
		t.Errorf("metrics were not asked for, but the daemon listens:\n%s", listeners)
	}
	const address = "127.0.0.1:9791"
	scrape := []any{"curl -sSf --noproxy *", "http://" + address + "/metrics"}
	a.run("ipoibd sysctl", "metrics.listen="+address)
	a.mentions(a.run(scrape), `ipoibd_up{interface="ib0"} 1`, `ipoibd_mode{interface="ib0",mode="datagram"} 1`)

	eventually(t, a.reaches(b.ip4))
	a.setMode(connected)
	a.ping(b.ip4)
	a.pingFails("10.0.0.99", unreachable(a.ip4))
	a.mentions(a.run(scrape),
		`ipoibd_mode{interface="ib0",mode="connected"} 1`,
		`ipoibd_mtu_bytes{interface="ib0"} 65520`,
		`ipoibd_peers{interface="ib0",transport="RC"} 1`,
		`ipoibd_mode_switches_total{interface="ib0"} 1`,
		`ipoibd_tx_rc_packets_total{interface="ib0"} 1`,
		`ipoibd_dropped_packets_total{interface="ib0",reason="unreachable"} 1`)

	a.run("ipoibd sysctl metrics.listen=")
	if a.try(scrape).exitStatus() == 0 {
		t.Error("metrics are still served after being turned off")
	}
}
