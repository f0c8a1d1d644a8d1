package ipoib

import "time"

const (
	// The window's bounds. A longer wait gains too little from saving one wake-up.
	minPollWindow = 60 * time.Microsecond
	maxPollWindow = 250 * time.Microsecond
	// pollAfterReplies is how often in a row the traffic must quickly change
	// direction before the window opens. A lone request and its response do not.
	pollAfterReplies = 8
	// bulkBytes in one direction, with nothing in the other, are a stream.
	bulkBytes = 32 << 10
	// streamGap without data ends a stream.
	streamGap = 10 * time.Millisecond

	// Polling pauses when other work wants the core, and for four times as long if
	// that happens again before it has caught worthwhileHits packets.
	minPollPause   = 10 * time.Millisecond
	maxPollPause   = 5 * time.Second
	worthwhileHits = 100
)

// pollWindow decides how long after a packet the loop looks for the next one before
// it sleeps. Like the kernel's halt-polling, it doubles when a longer window would
// have caught a packet, and halves when the longest would not have. Unlike that, it
// opens only for requests and responses: a stream is carried better in the batches
// that gather during a sleep.
type pollWindow struct {
	length time.Duration
	last   time.Time     // when data last passed
	gap    time.Duration // before that

	sending bool // the direction that it took
	run     int  // bytes since that changed
	replies int  // quick changes in a row

	hits     int // since the last pause
	pause    time.Duration
	resumeAt time.Time
}

// open reports whether the loop should still be looking.
func (w *pollWindow) open(now time.Time) bool { return now.Before(w.end()) }

// streamed reports whether the turn at that time went on with a stream.
func (w *pollWindow) streamed(turn time.Time) bool {
	return w.last.Equal(turn) && w.run == bulkBytes && w.gap < streamGap
}

// end returns when to stop looking.
func (w *pollWindow) end() time.Time { return w.last.Add(w.length) }

// carried takes the bytes of one turn. Bare TCP acknowledgements must not count,
// or a slow stream would pass for an exchange.
func (w *pollWindow) carried(received, sent int, now time.Time) {
	if received == 0 && sent == 0 {
		return
	}
	w.gap, w.last = now.Sub(w.last), now
	turned := received > 0 && w.sending || sent > 0 && !w.sending || received > 0 && sent > 0
	if turned {
		w.run = 0
	}
	w.sending, w.run = sent > 0, min(w.run+max(received, sent), bulkBytes)

	switch {
	case w.run == bulkBytes || now.Before(w.resumeAt):
		w.length, w.replies = 0, 0
	case w.gap > maxPollWindow:
		if w.length, w.replies = w.length/2, 0; w.length < minPollWindow {
			w.length = 0
		}
	case w.gap < w.length:
		w.hits = min(w.hits+1, worthwhileHits)
	case turned && w.replies < pollAfterReplies:
		w.replies++
	case turned:
		w.length = min(max(2*w.length, minPollWindow), maxPollWindow)
	}
}

// crowdedOut says that the loop lost its core while it polled. A sleeping loop is
// given the core when a packet comes, but a polling one has to wait its turn.
func (w *pollWindow) crowdedOut(now time.Time) {
	if w.hits == worthwhileHits {
		w.pause = 0
	}
	w.pause = min(max(4*w.pause, minPollPause), maxPollPause)
	w.length, w.hits, w.resumeAt = 0, 0, now.Add(w.pause)
}
