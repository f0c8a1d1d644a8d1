package soft

import "time"

const (
	// longPath is the round trip from which a window is too much for one burst.
	longPath = 2 * time.Millisecond
	// The pacer wakes at most once in paceInterval. It saves up for two of them,
	// or for one message of the largest size.
	paceInterval = time.Millisecond
	// paceGain leaves the window to set the rate, as long as the ACKs are spread.
	paceGain = 1.125
	minBurst = 64 << 10
)

// pacer spreads a window over a long path's round trip. ACKs do
// that as a rule, but not after a loss or a pause, when a whole window at once
// would overflow the bottleneck.
type pacer struct {
	rate    float64 // bytes a second; 0 on a short path
	credit  int
	cleared int // bytes acknowledged since the last refill
	at      time.Time
}

func (p *pacer) allows() bool { return p.rate == 0 || p.credit > 0 }

func (p *pacer) refill(w *window, now time.Time) {
	if w.base < longPath {
		*p = pacer{}
		return
	}
	if !now.After(p.at) {
		return
	}
	p.rate = paceGain * float64(w.size) / w.base.Seconds()
	// A turn that comes late may replace all that has left the path meanwhile.
	burst := max(int(p.rate*2*paceInterval.Seconds()), minBurst) + p.cleared
	earned := int(min(p.rate*now.Sub(p.at).Seconds(), maxWindow))
	p.credit, p.cleared, p.at = max(p.credit, min(p.credit+earned, burst)), 0, now
}

// hold follows a loss. The bottleneck is still full, and would lose the first packet again.
func (p *pacer) hold(now time.Time) { p.credit, p.cleared, p.at = 0, 0, now }

// next is when a sender that has no credit left should try again.
func (p *pacer) next() time.Time {
	return p.at.Add(max(time.Duration(float64(1-p.credit)/p.rate*float64(time.Second)), paceInterval))
}
