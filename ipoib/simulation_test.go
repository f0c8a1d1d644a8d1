package ipoib

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/verbs/soft/fabric"
	"ipoibd/internal/verbs/soft/roce"
	"ipoibd/internal/wire"
)

// A seed that fails is replayed by its name: go test ./ipoib -run 'TestFaults/seed=17$'.
var seeds = flag.Uint64("seeds", 150, "how many seeds each simulation runs")

func forEachSeed(t *testing.T, scenario func(*world)) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			simulate(t, seed, scenario)
		})
	}
}

func (w *world) chance(p float64) bool { return w.random.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }

func (w *world) anyMode() Mode { return []Mode{Datagram, Connected}[w.random.IntN(2)] }

// populate adds two to four hosts, on Ethernet of either size, in either mode.
func (w *world) populate() {
	for range 2 + w.random.IntN(3) {
		n := w.add(func(s *Settings) { s.Mode = w.anyMode() })
		if w.chance(0.3) {
			w.fabric.SetMTU(n.underlay, 1500)
		}
	}
	w.run(time.Millisecond)
}

func (w *world) anyPair() (from, to *node) {
	order := w.random.Perm(len(w.nodes))
	return w.nodes[order[0]], w.nodes[order[1]]
}

// anySize is mostly small, to keep a run short, and now and then up to the MTU.
func (w *world) anySize(from *node) int {
	limit := 1000
	if w.chance(0.15) {
		limit = from.host.mtu
	}
	return smallestProbe + w.random.IntN(limit-smallestProbe+1)
}

// slowDatagrams lets RC overtake UD, as it can on a real fabric.
func (w *world) slowDatagrams(by time.Duration) {
	w.intercept = func(p fabric.Packet) bool {
		var h roce.Header
		if h.Parse(p.Data); h.Opcode != roce.Datagram || h.QPN == wire.ManagementQPN || p.To.IsMulticast() {
			return false
		}
		p.Time, p.Data = p.Time.Add(by), slices.Clone(p.Data)
		w.fabric.Inject(p)
		return true
	}
}

func TestSwitchesDiscardNothing(t *testing.T) { forEachSeed(t, switchesDiscardNothing) }

func switchesDiscardNothing(w *world) {
	w.populate()
	w.slowDatagrams(w.fabric.Faults.Delay + w.upTo(3*time.Millisecond))
	type pair struct{ from, to *node }
	sent := map[pair][]int{}
	var switches []func() bool
	for range 250 {
		from, to := w.anyPair()
		if w.chance(0.1) {
			switches = append(switches, from.requestMode(w.anyMode()))
		}
		// DF must not cost a packet either, unless the peer's MTU is smaller for good.
		df := w.chance(0.5) && from.engine.link.DatagramMTU() <= to.engine.link.DatagramMTU()
		sent[pair{from, to}] = append(sent[pair{from, to}], from.send(to, w.anySize(from), df))
		w.run(time.Microsecond + w.upTo(500*time.Microsecond))
	}
	w.run(100 * time.Millisecond)

	for p, numbers := range sent {
		if got := p.to.got(p.from); !slices.Equal(got, numbers) {
			w.t.Errorf("%v to %v: sent %d packets, and %d came; in order: %v", p.from.ip, p.to.ip, len(numbers), len(got), slices.IsSorted(got))
		}
	}
	if n := slices.IndexFunc(switches, func(returned func() bool) bool { return !returned() }); n >= 0 {
		w.t.Errorf("switch %d has not returned", n)
	}
	for _, n := range w.nodes {
		for reason, count := range n.status().Drops {
			if count > 0 {
				w.t.Errorf("%v dropped %d as %s", n.ip, count, reason)
			}
		}
	}
	w.expectNoLeak()
}

func TestFaults(t *testing.T) { forEachSeed(t, faults) }

// faults relies on simHost to check that RC delivers once and in order.
func faults(w *world) {
	w.populate()
	calm := w.fabric.Faults
	for range 25 {
		switch n, _ := w.anyPair(); w.random.IntN(8) {
		case 0:
			w.fabric.Faults = fabric.Faults{
				Loss: w.random.Float64() * 0.3, Duplication: w.random.Float64() * 0.2,
				Reordering: w.random.Float64() * 0.3, Jitter: 1 + w.upTo(20*time.Millisecond), Delay: w.upTo(time.Millisecond),
			}
		case 1:
			w.fabric.Partition(n.underlay, w.random.IntN(2))
		case 2:
			w.fabric.Heal()
		case 3:
			n.kill()
			n.start()
		case 4:
			n.life++
			w.fabric.SetUp(n.underlay, w.chance(0.6))
		default:
			n.requestMode(w.anyMode())
		}
		for range w.random.IntN(15) {
			from, to := w.anyPair()
			from.send(to, w.anySize(from), w.chance(0.5))
			w.run(time.Microsecond + w.upTo(2*time.Millisecond))
		}
		if w.chance(0.2) {
			w.run(w.upTo(5 * time.Second))
		}
	}

	w.fabric.Faults = calm
	w.fabric.Heal()
	for _, n := range w.nodes {
		w.fabric.SetUp(n.underlay, true)
	}
	w.expectAllTalk(5 * time.Second)
	w.expectNoLeak()
}

// expectAllTalk sends between all pairs until one round arrives whole.
func (w *world) expectAllTalk(within time.Duration) {
	w.t.Helper()
	const round = 200 * time.Millisecond
	var silent []string
	for range within / round {
		var arrived []func()
		for _, from := range w.nodes {
			for _, to := range w.nodes {
				if from == to {
					continue
				}
				number := from.send(to, 1200, false)
				arrived = append(arrived, func() {
					if !slices.Contains(to.got(from), number) {
						silent = append(silent, fmt.Sprint(from.ip, " to ", to.ip))
					}
				})
			}
		}
		w.run(round)
		silent = nil
		for _, check := range arrived {
			check()
		}
		if silent == nil {
			return
		}
	}
	w.t.Errorf("after %v these still lose packets: %v", within, silent)
}

// expectNoLeak leaves the hosts idle until every timer has run out.
func (w *world) expectNoLeak() {
	w.t.Helper()
	w.run(30 * time.Minute)
	for _, n := range w.nodes {
		if s := n.status(); s.QueuePairs != 1 || s.Neighbours != 0 || !s.Up {
			w.t.Errorf("%v: up %v, with %d queue pairs and %d neighbours", n.ip, s.Up, s.QueuePairs, s.Neighbours)
		}
		if w.run(0); !n.timer.At().IsZero() || len(n.engine.tasks.tasks) > 0 {
			w.t.Errorf("%v still has a timer, at %v, or %d tasks", n.ip, n.timer.At(), len(n.engine.tasks.tasks))
		}
	}
}

func TestASeedReplays(t *testing.T) {
	for seed := range uint64(5) {
		first, second, other := simulate(t, seed, faults), simulate(t, seed, faults), simulate(t, seed+100, faults)
		if first != second || first == other {
			t.Errorf("seed %d gave %x, then %x; another seed gave %x", seed, first, second, other)
		}
	}
}
