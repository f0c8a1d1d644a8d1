//go:build lab

package lab

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

// recoveryTime is how soon traffic must be back once a port is active.
const recoveryTime = 5 * time.Second

// trio is Linux beside the subnet manager, and a daemon in each mode.
type trio struct{ linux, connected, datagram *machine }

func (s trio) awaitContact(t *testing.T) {
	t.Helper()
	awaitContact(t, s.connected, s.datagram)
	awaitContact(t, s.connected, s.linux)
	awaitContact(t, s.datagram, s.linux)
	s.connected.awaitTransport(t, s.datagram, "RC")
	s.connected.awaitTransport(t, s.linux, "RC")
}

// awaitGroups shows that the fabric knows the daemons' memberships.
func (s trio) awaitGroups(t *testing.T) {
	t.Helper()
	for _, group := range []string{"10.0.0.255", "224.0.0.1", "ff02::1"} {
		s.linux.awaitReach(t, s.connected, group)
		s.connected.awaitReach(t, s.datagram, group)
	}
}

// loseNothing runs streams between known neighbours while an event takes its
// course. None starts at Linux, which forgets its paths at such a time.
func (s trio) loseNothing(t *testing.T, event func()) {
	t.Helper()
	spec := stream.Spec{Size: 1200, Rate: 50}
	defer s.connected.startStream(t, s.datagram, s.datagram.v4, spec)()
	defer s.connected.startStream(t, s.linux, s.linux.v4, spec)()
	defer s.datagram.startStream(t, s.connected, s.connected.v6, spec)()
	event()
	s.awaitGroups(t)
}

func TestDaemonFabricEvents(t *testing.T) {
	Guest{Options: "--fabric ib --no-ipoib 1,3"}.Run(t, func(t *testing.T) {
		s := trio{
			linux:     linuxMachine(t, 0, ipoib.Datagram),
			connected: daemonMachine(t, 2, "--device iblab1 --mode connected"),
			datagram:  daemonMachine(t, 3, "--device iblab2"),
		}
		s.awaitContact(t)
		t.Run("Rounds", s.testRounds)
		t.Run("ChangedLID", s.testChangedLID)
		t.Run("ChangedPKeyTable", s.testChangedPKeyTable)
		t.Run("MovedSubnetManager", s.testMovedSubnetManager)
	})
}

// testRounds looks for what each event leaves behind. The counts are exact, so one
// more round of each daemon would show a leak. Rare orders of events are for the
// simulation, which tries far more of them.
func (s trio) testRounds(t *testing.T) {
	const rounds = 6
	var first holdings
	var slowest time.Duration
	for round := 0; round < rounds && !t.Failed(); round++ {
		s.loseNothing(t, func() { Shell(t, "labctl sm restart") })
		slowest = max(slowest, s.pullCable(t, 1+round%2))
		s.awaitContact(t)
		if round == 1 { // Both daemons have been through everything once.
			first = s.holdings(t)
		}
	}
	t.Logf("traffic was back at most %v after a port turned active", slowest.Round(time.Millisecond))
	var last holdings
	defer func() { t.Logf("after two rounds: %+v; after all: %+v", first, last) }()
	eventually(t, "the daemons to hold no more than at first", func() bool {
		s.awaitContact(t)
		last = s.holdings(t)
		return last.atMost(first)
	})
}

// pullCable returns how long traffic took to come back.
func (s trio) pullCable(t *testing.T, adapter int) time.Duration {
	t.Helper()
	pulled, other := s.connected, s.datagram
	if adapter == 2 {
		pulled, other = other, pulled
	}
	Shell(t, "labctl port %d down", adapter)
	eventually(t, "the daemon to miss its cable", func() bool { return strings.Contains(pulled.status(t).Waiting, "the cable") })
	Shell(t, "labctl port %d up", adapter)
	eventually(t, "the port to turn active", func() bool { return strings.Contains(portState(adapter), "ACTIVE") })
	active := time.Now()
	for _, pair := range [][2]*machine{{other, pulled}, {s.linux, pulled}, {pulled, other}, {pulled, s.linux}} {
		within(t, recoveryTime-time.Since(active), "traffic from "+pair[0].link+" to "+pair[1].link, func() bool {
			return pair[0].reaches(t, pair[1], pair[1].v4, smallDatagram)
		})
	}
	return time.Since(active)
}

// holdings counts, by name, what the daemons and the kernel say that they hold.
type holdings map[string]int

func (s trio) holdings(t *testing.T) holdings {
	t.Helper()
	h := holdings{}
	for _, m := range []*machine{s.connected, s.datagram} {
		status := m.status(t)
		h["queue pairs"] += status.QueuePairs
		h["descriptors"] += status.Descriptors
		h["goroutines"] += status.Goroutines
		h["peers"] += len(status.Peers)
		for _, g := range status.Groups {
			if g.State == "joined" || g.State == "joining" {
				h["groups"]++
			}
		}
		var pinned int
		must(fmt.Sscanf(Shell(t, "grep VmPin /proc/%d/status", status.PID), "VmPin: %d", &pinned))
		h["pinned KiB"] += pinned
	}
	// Not on Linux's adapter: it keeps for minutes a connection whose DREQ was lost.
	for line := range strings.Lines(Shell(t, "rdma resource show | grep 'iblab[12]:'")) {
		// As in "1: iblab1: pd 2 cq 3 qp 4".
		for fields := strings.Fields(line)[2:]; len(fields) >= 2; fields = fields[2:] {
			var count int
			must(fmt.Sscan(fields[1], &count))
			h["kernel "+fields[0]] += count
		}
	}
	return h
}

func (h holdings) atMost(limits holdings) bool {
	for name, count := range h {
		if count > limits[name] {
			return false
		}
	}
	return true
}

func (s trio) testChangedLID(t *testing.T) {
	before := s.connected.status(t).LinkAddress
	Shell(t, `labctl sm stop
		printf '0x0200000000000201 0x0020 0x0020\n\n0x0200000000000301 0x0021 0x0021\n\n' >/run/iblab/opensm/guid2lid
		labctl sm start`)
	eventually(t, "the new LIDs", func() bool { return s.connected.status(t).Port.LID == 0x20 && s.datagram.status(t).Port.LID == 0x21 })
	s.awaitContact(t)
	s.awaitGroups(t)
	if after := s.connected.status(t).LinkAddress; after != before {
		t.Errorf("the link address went from %s to %s", before, after)
	}
}

func (s trio) testChangedPKeyTable(t *testing.T) {
	setPartitions := func(text string) {
		Shell(t, "echo '%s' >/run/iblab/job/partitions.conf; kill -HUP $(</run/iblab/opensm.pid)", defaultPartition+text)
	}
	const (
		both  = "Late=0x0007, ipoib : ALL=full;\n"
		other = "Late=0x0007, ipoib : 0x0200000000000301=full;\n"
		// It takes the place in the table that the first had.
		usurper = "Usurper=0x0006, ipoib : ALL=full;\n"
	)
	a := numbered(12).foreground(t, "--device iblab1 --pkey 7 --mode connected")
	b := numbered(13).foreground(t, "--device iblab2 --pkey 0x8007")
	a.awaitWaiting(t, "P_Key 0x8007")
	s.loseNothing(t, func() {
		setPartitions(both)
		awaitContact(t, a, b)
		setPartitions(other + usurper)
		a.awaitWaiting(t, "P_Key 0x8007")
		setPartitions(usurper + both)
		awaitContact(t, a, b)
		a.awaitTransport(t, b, "RC")
	})
}

func (s trio) testMovedSubnetManager(t *testing.T) {
	s.loseNothing(t, func() {
		Shell(t, "labctl sm stop")
		before := s.datagram.status(t).Counters["sa_timeouts"]
		defer s.datagram.listen(t, "239.6.6.6").Close()
		eventually(t, "a join to go unanswered", func() bool { return s.datagram.status(t).Counters["sa_timeouts"] > before })
		Shell(t, "labctl sm start --guid 0x0200000000000401")
	})
	if manager, want := portAttribute(1, "sm_lid"), portAttribute(3, "lid"); manager != want {
		t.Fatalf("the subnet manager is at LID %s, not %s", manager, want)
	}
	// Only the new one can have answered for a new group.
	s.connected.awaitReach(t, s.datagram, "239.7.7.7")
	s.datagram.awaitReach(t, s.connected, "ff05::7:7")
}
