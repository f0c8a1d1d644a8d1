package ipoib

import (
	"testing"
	"time"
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
