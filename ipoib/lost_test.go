package ipoib

import (
	"testing"
	"time"
)

func TestADeadPeerStaysInSightForAWhile(t *testing.T) {
	for _, returns := range []bool{false, true} {
		simulate(t, 1, func(w *world) {
			a, b := w.pair(connected, asIs)
			b.kill()
			for range 15 {
				a.send(b, 100, false)
				w.run(time.Second)
			}
			s := a.status()
			if len(s.Peers) != 0 || len(s.LostPeers) != 1 {
				w.t.Fatalf("the peers are %+v, and the lost ones %+v", s.Peers, s.LostPeers)
			}
			if p := s.LostPeers[0]; p.Addresses[0] != b.ip || p.LostAt.IsZero() || p.LastFailure == "" || p.Drops == 0 {
				w.t.Errorf("the lost peer is %+v", p)
			}

			if returns {
				b.start()
				w.run(5 * time.Second)
				a.delivers(b, 100, false)
			} else {
				w.run(5 * time.Minute)
			}
			if lost := a.status().LostPeers; len(lost) != 0 {
				w.t.Errorf("returned: %v, and still lost: %+v", returns, lost)
			}
		})
	}
}
