package ipoib

import (
	"slices"
	"testing"
	"time"
)

var superPacket = probe{size: 60000, segment: 4000, df: true}

// waitingBehind fills a's connection to b, and returns how many of the packets are
// then still in the TUN.
func (w *world) waitingBehind(a, b *node, p probe, sent ledger) int {
	for range 100 {
		sent.send(a, b, p)
	}
	w.run(time.Microsecond)
	return len(a.host.outgoing)
}

func TestOnlyTCPWaitsInTheTUN(t *testing.T) {
	for _, p := range []probe{superPacket, {size: 60000}} {
		simulate(t, 1, func(w *world) {
			a, b := w.pair(connected, asIs)
			sent := ledger{}
			if waiting := w.waitingBehind(a, b, p, sent); (waiting > 0) != (p.segment > 0) {
				w.t.Errorf("%+v: %d packets wait in the TUN", p, waiting)
			}
			a.setMode(Datagram) // with the TUN paused
			w.run(time.Second)
			sent.expectAllInOrder(w.t)
		})
	}
}

func TestTCPToADeadPeerPausesTheOthersOnce(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, dead := w.pair(connected, asIs)
		live := w.add()
		w.run(time.Millisecond)
		a.delivers(live, 100, false)
		dead.kill()
		if w.waitingBehind(a, dead, superPacket, ledger{}) == 0 {
			w.t.Fatal("the TUN was not paused")
		}
		for _, limit := range []time.Duration{3 * time.Millisecond, 100 * time.Microsecond} {
			a.sendProbe(dead, superPacket)
			number := a.send(live, 100, false)
			if !w.until(limit, func() bool { return slices.Contains(live.got(a), number) }) {
				w.t.Errorf("a packet for another peer waited more than %v", limit)
			}
		}
	})
}
