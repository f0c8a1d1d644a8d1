package ipoib

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/host"
	"ipoibd/internal/verbs"
)

func TestASwitchWaitsForASlowConnection(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(connected, asIs)
		w.fabric.Faults.Delay = 900 * time.Millisecond // the drain takes two round trips
		const packets = 20
		for range packets {
			a.send(b, 60000, true)
		}
		a.requestMode(Datagram)
		if w.run(20 * time.Second); len(b.got(a)) != 1+packets || a.status().Drops["connection_lost"] > 0 {
			w.t.Errorf("%d of %d packets came; drops: %v", len(b.got(a))-1, packets, a.status().Drops)
		}
	})
}

func TestARefusalExposesARestartThatWasNotHeard(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(asIs, asIs)
		w.fabric.Partition(b.underlay, 1)
		b.kill()
		b.start()
		w.run(2 * time.Second)
		w.fabric.Heal()
		a.setMode(Connected)
		for range 200 {
			if a.delivers(b, 9000, true) && len(a.host.icmp) == 0 {
				return
			}
		}
		w.t.Errorf("no packet came in 2 s; %d ICMP errors", len(a.host.icmp))
	})
}

func (n *node) setLink(up bool) {
	n.host.down = !up
	n.host.report(host.Event{Kind: host.StateChanged})
	n.world.run(10 * time.Millisecond)
}

func TestAPeerThatIsSetDownAndUpGetsItsConnectionBack(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(connected, asIs)
		b.setLink(false)
		for range 100 {
			a.delivers(b, 9000, true)
		}
		b.setLink(true)
		if w.run(time.Second); !a.delivers(b, 9000, true) || len(a.host.icmp) > 0 {
			w.t.Errorf("%d ICMP errors; drops: %v", len(a.host.icmp), a.status().Drops)
		}
		a.expectPeer("RC", "")
	})
}

func TestAFailedReadingOfTheHostIsRepeated(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, _ := w.pair(asIs, asIs)
		a.host.failures = 2
		a.setLink(false)
		if w.run(5 * time.Second); a.engine.link.Up() {
			w.t.Error("the link is still up")
		}
	})
}

func TestPeersThatHaveGoneMakeWay(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(func(s *Settings) { s.MaxNeighbours = 2 }, asIs)
		for life := range 5 {
			b.kill()
			b.start()
			if w.run(time.Second); !a.delivers(b, 100, false) {
				w.t.Fatalf("after restart %d; drops: %v", life, a.status().Drops)
			}
		}
	})
}

func TestASweepLeavesRoomForASwitch(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(connected, asIs)
		nobody := &node{ip: b.ip}
		for range 1000 {
			nobody.ip = nobody.ip.Next()
			a.send(nobody, 60000, true)
		}
		const packets = 60
		for range packets {
			a.send(b, 60000, true)
		}
		if a.setMode(Datagram); !w.until(time.Second, func() bool { return len(b.got(a)) == 1+packets }) {
			w.t.Errorf("%d of %d packets came; drops: %v", len(b.got(a))-1, packets, a.status().Drops)
		}
	})
}

func TestGroupPacketsFollowTheSmallestMTU(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, small, smaller := w.add(), w.add(), w.add()
		pieces := func(of *node, ethernetMTU int) uint64 {
			w.fabric.SetMTU(of.underlay, ethernetMTU)
			w.run(2 * time.Second)
			before := a.status().Counters["tx_multicast_packets"]
			a.send(&node{ip: netip.MustParseAddr("239.1.1.1")}, 4000, false)
			w.run(time.Millisecond)
			return a.status().Counters["tx_multicast_packets"] - before
		}
		got := []uint64{pieces(small, 2200), pieces(smaller, 1500), pieces(smaller, 9000), pieces(small, 9000)}
		if !slices.Equal(got, []uint64{2, 4, 2, 1}) {
			w.t.Errorf("4000 bytes left in %v pieces", got)
		}
	})
}

// failedAdapter reports its failure once, and then neither sends nor receives.
type failedAdapter struct {
	verbs.Endpoint
	events []verbs.Event
}

func (f *failedAdapter) Poll(uint, time.Time) *verbs.Batch {
	batch := &verbs.Batch{Events: f.events}
	f.events = nil
	return batch
}

func (*failedAdapter) Flush(time.Time)     {}
func (*failedAdapter) Deadline() time.Time { return time.Time{} }

func TestAFailedAdapterEndsTheInterfaceWithTheCause(t *testing.T) {
	simulate(t, 1, func(w *world) {
		a, b := w.pair(connected, connected)
		cause := errors.New("the adapter was removed")
		a.adapter.endpoint.Endpoint = &failedAdapter{a.adapter.endpoint.Endpoint, []verbs.Event{{Kind: verbs.EventFatal, Err: cause}}}
		a.send(b, 60000, true) // It can never complete.
		if !w.until(time.Second, func() bool { return !a.running }) {
			w.t.Fatal("the interface is still there")
		}
		<-a.Done()
		if _, err := a.Status(); err == nil || !errors.Is(a.Err(), cause) {
			w.t.Errorf("it ended with %v, and Status then says %v", a.Err(), err)
		}
	})
}
