package ibverbs

import (
	"testing"
	"time"
)

// A sender that always has more goes through each path in turn, for six seconds.
func TestABacklogFollowsItsPath(t *testing.T) {
	const message, sendMemory, tick = 32 << 10, 4 << 20, 100 * time.Microsecond
	var (
		b       backlog
		now     = time.Unix(1e9, 0)
		freeAt  time.Time
		doneAts []time.Time
	)
	for _, path := range []struct {
		megabits  int
		roundTrip time.Duration
	}{{100, 0}, {10000, 0}, {100, time.Millisecond}, {500, 40 * time.Millisecond}, {1000, 0}} {
		each := time.Duration(message*8*1000/path.megabits) * time.Nanosecond
		var delivered int
		var longest time.Duration
		for elapsed := time.Duration(0); elapsed < 6*time.Second; elapsed, now = elapsed+tick, now.Add(tick) {
			if elapsed == 4*time.Second {
				delivered, longest = 0, 0
			}
			for ; len(doneAts) > 0 && !now.Before(doneAts[0]); doneAts = doneAts[1:] {
				b.complete(message, now)
				delivered++
			}
			for b.admits(now) && b.held < sendMemory {
				if b.add(message, now); freeAt.Before(now) {
					freeAt = now
				}
				freeAt = freeAt.Add(each)
				doneAts, longest = append(doneAts, freeAt.Add(path.roundTrip)), max(longest, freeAt.Sub(now))
			}
		}
		if used := time.Duration(delivered) * each; used < 1900*time.Millisecond || longest > 25*time.Millisecond+2*path.roundTrip {
			t.Errorf("%+v: busy for %v of the last two seconds, with waits of up to %v", path, used, longest)
		}
	}
}
