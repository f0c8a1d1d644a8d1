package ipoib

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/verbs/soft/fabric"
)

// recoveryTime is how soon after a fault's end its effect must end too.
const recoveryTime = 5 * time.Second

// allHosts stands for the group that every simulated host is in.
var allHosts = &node{ip: netip.MustParseAddr("224.0.0.1")}

func TestTrafficIsBackWithinFiveSeconds(t *testing.T) { forEachSeed(t, roughNetwork) }

// roughNetwork has a long and narrow network, and spells of faults on it. Only a few
// hosts send, since a restarted host's own packets would give its new QPN away.
func roughNetwork(w *world) {
	if w.chance(0.4) {
		w.populateSubnet()
	} else {
		w.populate()
	}
	w.fabric.Faults.Delay += w.upTo(20 * time.Millisecond)
	calm := w.fabric.Faults
	usual := fabric.Bottleneck{Mbps: 100 * w.random.IntN(3), Queue: 50 * time.Millisecond}
	for range 3 {
		var talkers [][2]*node
		for range 1 + w.random.IntN(2) {
			from, to := w.anyPair()
			talkers = append(talkers, [2]*node{from, to})
		}
		w.talk(talkers, ledger{}, time.Second)
		for range 1 + w.random.IntN(4) {
			w.roughen(talkers[0][0], talkers[0][1])
			if spell := w.upTo(4 * time.Second); w.chance(0.8) {
				w.talk(talkers, ledger{}, spell)
			} else {
				w.run(spell)
			}
		}

		w.fabric.Faults = calm
		w.fabric.Heal()
		for _, n := range w.nodes {
			w.fabric.SetBottleneck(n.underlay, usual)
		}
		w.expectBack(talkers)
	}
	w.expectNoLeak()
}

// roughen starts one fault between a sender and its receiver.
func (w *world) roughen(from, to *node) {
	switch w.random.IntN(6) {
	case 0:
		w.fabric.Faults.Loss = w.random.Float64() * 0.5
		w.fabric.Faults.Reordering, w.fabric.Faults.Jitter = w.random.Float64()*0.3, 1+w.upTo(20*time.Millisecond)
	case 1:
		w.fabric.SetBottleneck(to.underlay, fabric.Bottleneck{Mbps: 1 + w.random.IntN(10), Queue: w.upTo(500 * time.Millisecond)})
		for range w.random.IntN(20) {
			from.send(to, from.host.mtu, false)
		}
	case 2:
		from.requestMode(w.anyMode())
	case 3:
		w.fabric.Partition(to.underlay, 1)
	default:
		w.fabric.Partition(to.underlay, 1)
		w.changeUnheard([]*node{from, to, to}[w.random.IntN(3)])
	}
}

// changeUnheard makes one of the changes that a host announces.
func (w *world) changeUnheard(n *node) {
	switch {
	case w.chance(0.7):
		n.kill()
		n.start()
	case n.hca != nil:
		w.endLives(n.hca)
		n.hca.ChangeLID()
	default:
		n.life++
		w.fabric.SetMTU(n.underlay, []int{1500, 9000}[w.random.IntN(2)])
	}
}

// talk has each talker send every kind of packet, four times a second.
func (w *world) talk(talkers [][2]*node, sent ledger, d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); w.run(min(time.Second/4, time.Until(end))) {
		for _, pair := range talkers {
			from, to := pair[0], pair[1]
			sent.send(from, to, probe{size: 1200, df: true})
			sent.send(from, to, probe{size: 1200, ipv6: w.ipv6})
			sent.send(from, to, probe{size: 5000})
			sent.send(from, to, probe{size: 5000, segment: 1200})
			s := stream{source: from.ip, to: to}
			sent[s] = append(sent[s], from.send(allHosts, 3000, false))
		}
	}
}

// expectBack is the invariant: from recoveryTime on, no packet is lost.
func (w *world) expectBack(talkers [][2]*node) {
	w.t.Helper()
	w.talk(talkers, ledger{}, recoveryTime)
	sent := ledger{}
	w.talk(talkers, sent, 2*time.Second)
	if missing := sent.missing(); len(missing) > 0 {
		w.t.Errorf("%v after the faults had ended, these were lost or held up: %v", recoveryTime, missing)
	}
}
