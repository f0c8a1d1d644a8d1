package ipoib

import (
	"slices"
	"testing"
	"time"

	"ipoibd/internal/verbs/soft/fabric"
)

// slowPort is a switch's port of 100 Mbit/s with a buffer of 20 ms.
type slowPort struct {
	freeAt time.Time
	drops  int
}

func (w *world) slowPortBefore(to *node) *slowPort {
	const byteTime, buffer = 80 * time.Nanosecond, 20 * time.Millisecond
	port := new(slowPort)
	w.intercept = func(p fabric.Packet) bool {
		switch {
		case p.To != to.underlay:
			return false
		case port.freeAt.Before(p.Time):
			port.freeAt = p.Time
		case port.freeAt.Sub(p.Time) > buffer:
			port.drops++
			return true
		}
		port.freeAt = port.freeAt.Add(time.Duration(len(p.Data)) * byteTime)
		p.Time = port.freeAt.Add(w.fabric.Faults.Delay)
		w.fabric.Inject(p)
		return true
	}
	return port
}

func TestASmallFlowPassesABacklog(t *testing.T) {
	for _, bulk := range []probe{superPacket, {size: 60000}} {
		simulate(t, 1, func(w *world) {
			a, b := w.pair(connected, asIs)
			w.slowPortBefore(b)
			for range 200 { // a second's worth, and more than the queue holds
				a.sendProbe(b, bulk)
			}
			w.run(200 * time.Millisecond)
			small := probe{size: 100}
			if bulk.segment == 0 {
				small.segment = 100
			}
			number := a.sendProbe(b, small)
			if !w.until(60*time.Millisecond, func() bool { return slices.Contains(b.got(a), number) }) || a.onlyPeer().QueuedBytes < 1<<20 {
				w.t.Errorf("a small packet waited over 60 ms behind %+v, or nothing else waited", bulk)
			}
			w.run(2 * time.Second)
			if signals := a.count("congestion"); (signals > 0) != (bulk.segment > 0) {
				w.t.Errorf("%d packets of %+v were dropped for congestion", signals, bulk)
			}
		})
	}
}

func TestASwitchReleasesABacklogNoFasterThanItWasLeaving(t *testing.T) {
	for bulk, before := range map[probe]time.Duration{{size: 4000}: 200 * time.Millisecond, superPacket: 90 * time.Millisecond} {
		simulate(t, 1, func(w *world) {
			a, b := w.pair(connected, asIs)
			port, sent := w.slowPortBefore(b), ledger{}
			for range 6_000_000 / bulk.size { // half a second's worth
				sent.send(a, b, bulk)
			}
			w.run(before)
			a.setMode(Datagram)
			if queued := a.onlyPeer().QueuedBytes; queued < 1<<20 {
				w.t.Fatalf("only %d bytes waited", queued)
			}
			port.drops = 0
			if w.run(time.Second); port.drops > 0 {
				w.t.Errorf("%+v: the port dropped %d datagrams", bulk, port.drops)
			}
			if a.count("congestion") == 0 { // TCP may have been signalled before the switch
				sent.expectAllInOrder(w.t)
			}
		})
	}
}

func TestPacingGivesWayBeforeTheQueueOverflows(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(connected, asIs)
		w.slowPortBefore(b)
		sent, datagram := ledger{}, probe{size: 4000}
		for range 500 {
			sent.send(a, b, datagram)
		}
		w.run(50 * time.Millisecond)
		a.setMode(Datagram)
		w.run(time.Millisecond)
		w.intercept = nil // the path is fast again, and so is the sender
		w.run(20 * time.Millisecond)
		for range 100 {
			for range 30 {
				sent.send(a, b, datagram)
			}
			w.run(100 * time.Microsecond)
		}
		w.run(time.Second)
		sent.expectAllInOrder(w.t)
	})
}
