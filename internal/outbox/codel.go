package outbox

import (
	"math"
	"time"
)

const (
	// delayTarget is how long TCP's packets may wait. Other flows pass them, so it can be
	// longer than CoDel's usual 5 ms, which a busy host's scheduler alone exceeds.
	delayTarget = 20 * time.Millisecond
	// delayInterval is for how long they may wait longer before the first signal.
	delayInterval = 100 * time.Millisecond
)

// codel tells a standing queue from a burst, after RFC 8289.
type codel struct {
	signalAt time.Time // zero while the delay is within the target
	signals  int
}

// signal takes the delay of a packet that is about to leave, and reports whether to
// mark or drop it. Signals come ever closer together until the delay falls.
func (c *codel) signal(delay time.Duration, now time.Time) bool {
	switch {
	case delay <= delayTarget:
		*c = codel{}
	case c.signalAt.IsZero():
		c.signalAt = now.Add(delayInterval)
	case !now.Before(c.signalAt):
		c.signals++
		c.signalAt = now.Add(time.Duration(float64(delayInterval) / math.Sqrt(float64(c.signals))))
		return true
	}
	return false
}
