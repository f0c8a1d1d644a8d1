package ipoib

import (
	"net/netip"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// star has one hub exchange packets with many peers, in datagram mode, then in
// connected mode, then in datagram mode again. It returns the hub's share of the
// processor time, and how much the heap of all hosts grew while connected.
func star(w *world, peers int) (hubTime time.Duration, heap int) {
	w.fabric.Faults.NoMulticast = true // so that the peers do not hear each other
	hub := w.add()
	for range peers {
		w.add(func(s *Settings) { s.Peers = []netip.Addr{hub.underlay} })
	}
	w.run(time.Second)
	before := heapInUse()
	hub.around = func(turn func()) {
		start := realClock()
		turn()
		hubTime += realClock() - start
	}

	for round, mode := range []Mode{Datagram, Connected, Datagram} {
		for _, n := range w.nodes {
			n.requestMode(mode)
		}
		w.run(10 * time.Millisecond)
		for _, n := range w.nodes[1:] {
			n.send(hub, 1200, true)
			w.run(100 * time.Microsecond)
			hub.send(n, 1200, true)
		}
		w.run(time.Second)
		for _, n := range w.nodes[1:] {
			if len(hub.got(n)) != round+1 || len(n.got(hub)) != round+1 {
				w.t.Fatalf("round %d: the hub has %d packets from %v, which has %d", round, len(hub.got(n)), n.ip, len(n.got(hub)))
			}
		}
		want := 1
		if mode == Connected {
			want, heap = 1+2*peers, heapInUse()-before
		}
		if got := hub.engine.endpoint.QueuePairs(); got != want {
			w.t.Fatalf("in %s mode the hub has %d queue pairs, want %d", mode, got, want)
		}
	}
	return hubTime, heap
}

func heapInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // sync.Pool lets go only at the second
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// realClock is not the one that synctest replaces.
func realClock() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // that clock always exists
	return time.Duration(now.Nano())
}

// TestManyPeers asserts no figure. With -v it prints the cost of a peer at two
// sizes, from interleaved runs: go test ./ipoib -run ManyPeers -v -count 5.
func TestManyPeers(t *testing.T) {
	for _, peers := range []int{64, 640} {
		simulate(t, 1, func(w *world) {
			hubTime, heap := star(w, peers)
			t.Logf("%d peers: for each, %v at the hub, and %d bytes of heap at both ends together",
				peers, hubTime/time.Duration(peers), heap/peers)
		})
	}
}
