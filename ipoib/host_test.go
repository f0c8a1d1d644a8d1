package ipoib

import (
	"testing"
	"time"

	"ipoibd/internal/host"
)

func TestAPacketSentAsTheInterfaceIsSetUpArrives(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(asIs, asIs)
		a.setLink(false)
		before := len(b.got(a))
		a.host.down = false
		a.host.report(host.Event{Kind: host.StateChanged})
		a.send(b, 100, true)
		if w.run(time.Second); len(b.got(a)) != before+1 {
			w.t.Errorf("the packet was lost; drops: %v", a.status().Drops)
		}
	})
}

func TestAnOperatorsMTUSurvivesASwitchInTheSameTurn(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, _ := w.pair(connected, asIs)
		w.run(time.Second)
		_ = a.host.SetMTU(1500)
		if a.setMode(Datagram); a.status().MTU != 1500 {
			w.t.Errorf("the MTU is %d", a.status().MTU)
		}
	})
}

// slowRoutes makes every flow wait for its next hop.
type slowRoutes struct {
	pending map[host.Flow]bool
}

func (r *slowRoutes) NextHop(f host.Flow, _ time.Time) host.Hop {
	r.pending[f] = true
	return host.Hop{Kind: host.Pending}
}

func (r *slowRoutes) answer(h *simHost) {
	for f := range r.pending {
		h.report(host.Event{Kind: host.HopFound, Flow: f, Hop: host.Hop{Kind: host.Unicast, Addr: f.Dst}})
	}
	clear(r.pending)
}

func TestPacketsWaitInTheDeviceWhileManyLackANextHop(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(asIs, asIs)
		routes := &slowRoutes{pending: map[host.Flow]bool{}}
		a.host.nextHop = routes.NextHop
		const packets = 1000
		before := len(b.got(a))
		for range packets {
			a.send(b, 1000, true)
		}
		if w.run(time.Millisecond); len(a.host.outgoing) < packets/2 {
			w.t.Errorf("only %d packets were left in the device", len(a.host.outgoing))
		}
		for range 20 {
			routes.answer(a.host)
			w.run(10 * time.Millisecond)
		}
		if got := len(b.got(a)) - before; got != packets {
			w.t.Errorf("%d of %d packets came; drops: %v", got, packets, a.status().Drops)
		}
	})
}

func TestCloseSendsWhatWaitsForANextHop(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(asIs, asIs)
		routes := &slowRoutes{pending: map[host.Flow]bool{}}
		a.host.nextHop = routes.NextHop
		before := len(b.got(a))
		a.send(b, 100, true)
		w.run(time.Millisecond)
		w.begin(func() { a.Close() })
		w.run(10 * time.Millisecond)
		routes.answer(a.host)
		if w.run(time.Second); len(b.got(a)) != before+1 {
			w.t.Error("the packet was lost")
		}
	})
}
