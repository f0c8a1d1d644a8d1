package ipoib

import (
	"testing"
	"time"
)

func auto(s *Settings) { s.Mode = Auto }

// stream sends a super-packet at each interval, for a while.
func (n *node) stream(to *node, sent ledger, interval, lasting time.Duration) {
	for range lasting / interval {
		sent.send(n, to, superPacket)
		n.world.run(interval)
	}
}

func TestAutoConnectsToNobodyForAPing(t *testing.T) {
	simulate(t, 1, func(w *world) {
		for range 64 {
			w.add(auto)
		}
		w.run(time.Second)
		a := w.nodes[0]
		for _, b := range w.nodes[1:] {
			if !a.delivers(b, 100, false) || !b.delivers(a, 100, false) {
				w.t.Errorf("%v did not answer", b.ip)
			}
		}
		if s := a.status(); s.QueuePairs != 1 || s.Counters["connections_opened"] != 0 || s.MTU != s.DatagramMTU || len(s.Peers) != 63 {
			w.t.Errorf("%d queue pairs for %d peers, at MTU %d", s.QueuePairs, len(s.Peers), s.MTU)
		}
		a.expectPeer("UD", "no bulk traffic")
	})
}

func TestAutoFollowsBulkTrafficWithoutFlapping(t *testing.T) {
	const bulk, middling, slight = 10 * time.Millisecond, 200 * time.Millisecond, time.Second
	simulate(t, 1, func(w *world) {
		a, b := w.pair(auto, asIs)
		w.slowDatagrams(2 * time.Millisecond)
		sent := ledger{}
		for range 2 {
			a.stream(b, sent, middling, 10*time.Second)
			a.expectPeer("UD", "no bulk traffic")
			a.stream(b, sent, bulk, 500*time.Millisecond)
			a.expectPeer("RC", "it takes bulk traffic")
			a.stream(b, sent, middling, 10*time.Second)
			w.run(3 * time.Second)
			a.stream(b, sent, middling, 2*time.Second)
			a.expectPeer("RC", "it takes bulk traffic")
			a.stream(b, sent, slight, 8*time.Second)
			a.expectPeer("UD", "no bulk traffic")
		}
		sent.expectAllInOrder(w.t)
		if s := a.status(); s.Counters["connections_opened"] != 2 || s.QueuePairs != 1 || s.MTU != s.DatagramMTU {
			w.t.Errorf("opened %d connections, and has %d queue pairs at MTU %d", s.Counters["connections_opened"], s.QueuePairs, s.MTU)
		}
		w.expectNoLeak()
	})
}

func TestAutoHoldsNoConnectionThatGainsNothing(t *testing.T) {
	for reason, tune := range map[string][2]func(*Settings){
		"cm.offload is 0":  {noOffload, asIs},
		"has cm.offload=0": {asIs, noOffload},
		"cm.accept=0":      {asIs, func(s *Settings) { s.AcceptConnections = false }},
	} {
		simulate(t, 1, func(w *world) {
			a, b := w.pair(func(s *Settings) { auto(s); tune[0](s) }, tune[1])
			sent := ledger{}
			a.stream(b, sent, 20*time.Millisecond, 3*time.Second)
			sent.expectAllInOrder(w.t)
			if a.expectPeer("UD", reason); a.status().QueuePairs != 1 || a.count("connections_opened") > 1 {
				w.t.Errorf("%s: opened %d connections", reason, a.count("connections_opened"))
			}
		})
	}
}

func TestASwitchToAutoKeepsOnlyTheBusyConnection(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, busy := w.pair(connected, asIs)
		quiet := w.add()
		w.run(time.Millisecond)
		a.delivers(quiet, 100, false)
		a.stream(busy, ledger{}, 10*time.Millisecond, 500*time.Millisecond)

		outcome, s := a.setMode(Auto), a.status()
		if outcome.Mode != Auto || outcome.MTU != s.DatagramMTU || outcome.Unanswered != nil {
			w.t.Errorf("the switch gave %+v", outcome)
		}
		if s.Peers[0].Transport != "RC" || s.Peers[1].Transport != "UD" || s.Counters["connections_opened"] != 2 {
			w.t.Errorf("after %d connections the peers are %+v", s.Counters["connections_opened"], s.Peers)
		}
		if a.setMode(Datagram); a.status().QueuePairs != 1 {
			w.t.Error("a connection outlived the switch to datagram")
		}
	})
}
