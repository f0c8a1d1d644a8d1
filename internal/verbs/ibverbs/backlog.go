package ibverbs

import "time"

const (
	// backlogTime is how much a connection may hold beyond two round trips. It covers the
	// time for which the loop may not be scheduled.
	backlogTime = 10 * time.Millisecond
	// minBacklog keeps a second large message behind the one that is leaving.
	minBacklog = 128 << 10
	// retimeAfter is how often a limited connection is let run empty. Only then can a
	// longer path be told from a slower one.
	retimeAfter = 2 * time.Second
)

// backlog keeps a connection from holding more than it delivers promptly, as the kernel's
// byte queue limits do for a NIC. Packets are better off in their peer's queue, where
// flows take turns. On a path of some gigabits the send memory runs out first.
type backlog struct {
	held  int
	limit int // 0 until the path has proved slow

	// Of the present period:
	since            time.Time
	ahead, delivered int // what was held at its start, and what has completed since
	refused          bool

	roundTrip time.Duration // 0 until it has been measured
	emptyAt   time.Time     // when a message last entered the empty queue
	timing    bool          // that message has not completed
}

// admits reports whether the connection may take another message.
func (b *backlog) admits(now time.Time) bool {
	if period, age := backlogTime+2*b.roundTrip, now.Sub(b.since); age >= period {
		b.adjust(int(float64(b.delivered) * float64(period) / float64(age)))
		b.since, b.ahead, b.delivered, b.refused = now, b.held, 0, false
	}
	full := b.limit > 0 && (b.held >= b.limit || b.held > 0 && now.Sub(b.emptyAt) > retimeAfter)
	b.refused = b.refused || full
	return !full
}

// adjust takes the bytes that were delivered in a period's time. One stall at most
// halves the backlog.
func (b *backlog) adjust(delivered int) {
	switch {
	case b.delivered < b.ahead && b.roundTrip > 0:
		b.limit = max(delivered, b.held/2, minBacklog)
	case b.refused:
		b.limit = max(delivered, b.limit)
	}
}

func (b *backlog) add(bytes int, now time.Time) {
	if b.held == 0 {
		b.emptyAt, b.timing = now, true
	}
	b.held += bytes
}

func (b *backlog) complete(bytes int, now time.Time) {
	b.held -= bytes
	b.delivered += bytes
	if b.timing {
		b.roundTrip, b.timing = max(now.Sub(b.emptyAt), time.Microsecond), false
	}
}

// signalEvery returns after how many bytes a send is to be signalled. A limited
// connection must learn of room before it has run empty.
func (q *sendQueue) signalEvery() int {
	if q.conn == nil || q.conn.backlog.limit == 0 {
		return signalBytes
	}
	return min(q.conn.backlog.limit/4, signalBytes)
}
