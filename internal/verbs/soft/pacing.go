package soft

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"ipoibd/internal/verbs/soft/roce"
)

const (
	firstWindowBytes = 128 << 10
	minWindow        = 16 // packets
	maxWindowBytes   = 2 << 20
	// windowMemory is how long a closed connection's window says something of its path.
	windowMemory = 10 * time.Second

	// The RTO has two minimums. Without loss, a late ACK means a busy peer, so the
	// minimum is long. After a loss it is short, because each wait costs throughput.
	losslessTimeout = 20 * time.Millisecond
	lossyTimeout    = 500 * time.Microsecond
	lossMemory      = time.Second
	maxTimeout      = 250 * time.Millisecond
	maxBackOffs     = 9 // takes lossyTimeout to maxTimeout
)

// window is the congestion window, in packets. It doubles each round trip until
// the first loss, then grows by one packet each round trip and halves on loss.
type window struct {
	size, threshold, limit int
	credit                 int    // packets acknowledged towards the next step
	filled                 bool   // it has held something back since it last grew
	recovering             bool   // it has shrunk for packets before
	recoverAt              uint32 // this PSN
}

func (w *window) init(mtu int) {
	*w = window{size: firstWindowBytes / mtu, threshold: maxWindowBytes / mtu, limit: maxWindowBytes / mtu}
}

func (w *window) grow(acknowledged int, unacked uint32) {
	w.recovering = w.recovering && roce.Distance(unacked, w.recoverAt) < 0
	if !w.filled {
		return
	}
	w.filled = false
	if w.size < w.threshold {
		w.size = min(w.size+acknowledged, w.threshold)
	} else if w.credit += acknowledged; w.credit >= w.size {
		w.size, w.credit = min(w.size+1, w.limit), 0
	}
}

// shrink halves the window, once for all the packets before highest.
func (w *window) shrink(highest uint32) {
	if !w.recovering {
		w.size = max(w.size/2, minWindow)
		w.threshold, w.credit, w.filled = w.size, 0, false
		w.recovering, w.recoverAt = true, highest
	}
}

// pastWindows lets a connection start where the last one to its host stopped,
// so that a mode switch under load does not fall back into slow start. Hosts
// that share a slot merely forget sooner.
type pastWindows [256]struct {
	host            netip.Addr
	size, threshold int
	limit           int // tells whether the path MTU is the same
	at              time.Time
}

func slotOf(host netip.Addr) byte { return host.As16()[15] }

func (p *pastWindows) remember(host netip.Addr, w *window, now time.Time) {
	past := &p[slotOf(host)]
	past.host, past.size, past.threshold, past.limit, past.at = host, w.size, w.threshold, w.limit, now
}

func (p *pastWindows) recall(host netip.Addr, w *window, now time.Time) {
	if past := &p[slotOf(host)]; past.host == host && past.limit == w.limit && now.Sub(past.at) < windowMemory {
		w.size, w.threshold = past.size, past.threshold
	}
}

// roundTrip times one packet at a time, and derives the RTO as RFC 6298 does.
type roundTrip struct {
	mean, deviation time.Duration
	backOffs        int
	lossyUntil      time.Time

	timing bool
	psn    uint32
	sentAt time.Time // zero until the packet has left
}

func (r *roundTrip) start(psn uint32) {
	if !r.timing {
		r.timing, r.psn, r.sentAt = true, psn, time.Time{}
	}
}

func (r *roundTrip) stamp(now time.Time) {
	if r.timing && r.sentAt.IsZero() {
		r.sentAt = now
	}
}

func (r *roundTrip) cancel() { r.timing = false }

func (r *roundTrip) acknowledged(unacked uint32, now time.Time) {
	if !r.timing || roce.Distance(unacked, r.psn) <= 0 {
		return
	}
	r.stamp(now)
	sample := min(now.Sub(r.sentAt), maxTimeout)
	if r.mean == 0 {
		r.mean, r.deviation = sample, sample/2
	} else {
		r.deviation += ((sample - r.mean).Abs() - r.deviation) / 4
		r.mean += (sample - r.mean) / 8
	}
	r.timing, r.backOffs = false, 0
}

// sawLoss notes a NAK, which also shows that earlier time-outs were not too short.
func (r *roundTrip) sawLoss(now time.Time) { r.lossyUntil, r.backOffs = now.Add(lossMemory), 0 }

func (r *roundTrip) backOff() { r.backOffs = min(r.backOffs+1, maxBackOffs) }

// timedOut takes only a time-out above losslessTimeout as a sign of loss. Shorter
// ones are often false, and would keep the floor low for ever.
func (r *roundTrip) timedOut(now time.Time) {
	r.cancel()
	r.backOff()
	if !now.Before(r.lossyUntil) {
		r.lossyUntil = now.Add(lossMemory)
	}
}

// timeout adds up to a quarter, so that senders who lost together do not retry together.
func (r *roundTrip) timeout(now time.Time, random *rand.Rand) time.Duration {
	floor := losslessTimeout
	if now.Before(r.lossyUntil) && r.mean > 0 {
		floor = lossyTimeout
	}
	wait := min(max(r.mean+4*r.deviation, floor)<<r.backOffs, maxTimeout)
	return wait + time.Duration(random.Int64N(int64(wait/4)))
}
