//go:build lab

package lab

import (
	"os"
	"testing"
	"time"

	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// testCosts counts what a packet costs. Unlike time, that does not depend on
// the emulation.
func testCosts(t *testing.T, from, to string) {
	a, b := newNode(t, from), newNode(t, to)
	conn, _ := a.connect(b)
	head := make([]byte, wire.HeaderLen)
	for _, c := range []struct {
		name           string
		via            verbs.Sender
		size, segments int // of each message, and from one Buffer
		buffers        int // in a turn
		maxCopied      float64
	}{
		{"RC, whole packets", conn, wire.ConnectedMTU, 1, 8, wire.HeaderLen},
		{"UD, segments", a.addressOf(b), 2000, 32, 1, 2000 / 8},
	} {
		burst, giveUp := c.segments*c.buffers, time.Now().Add(patience)
		turn := func() {
			for range c.buffers {
				buffer := a.Buffer()
				for i := range c.segments {
					if !c.via.Send(head, buffer[i*c.size:][:c.size]) {
						t.Fatal("no room to send")
					}
				}
			}
			calls := a.stats.Counts[stats.LibraryCalls]
			if a.Flush(time.Now()); a.stats.Counts[stats.LibraryCalls] != calls+1 {
				t.Error("a turn's sends were not posted in one call")
			}
			for received := 0; received < burst || c.via.Pending() > 0; {
				if time.Now().After(giveUp) {
					t.Fatalf("%d of %d arrived", received, burst)
				}
				a.Poll(1, time.Now())
				received += len(b.Poll(1, time.Now()).Packets)
			}
		}
		turn()
		a.stats = stats.Set{}
		const turns = 10
		allocations := testing.AllocsPerRun(turns-1, turn)
		each := func(count stats.Count) float64 { return float64(a.stats.Counts[count]) / float64(turns*burst) }
		t.Logf("%s: %.0f allocations a turn; for each message sent, %.1f bytes copied and %.3f completions",
			c.name, allocations, each(stats.CopiedBytes), each(stats.Completions))
		if allocations > 0 || each(stats.CopiedBytes) > c.maxCopied || each(stats.Completions) > 0.25 {
			t.Errorf("%s cost too much", c.name)
		}
	}
}

// testLeaks closes more connections, with messages on their way, than a shared
// receive queue has buffers, and then checks that the kernel holds nothing.
func testLeaks(t *testing.T, from, to string) {
	held := func() (string, int) {
		return Shell(t, "rdma resource show; grep VmPin /proc/%d/status", os.Getpid()), len(must(os.ReadDir("/proc/self/fd")))
	}
	resources, files := held()
	t.Run("Use", func(t *testing.T) {
		a, b := newNode(t, from), newNode(t, to)
		check(t, b.Attach(b.joinBroadcast()))
		toB, message := a.addressOf(b), make([]byte, 20000)
		for range 70 {
			out, in := a.connect(b)
			out.Send(nil, message)
			out.Send(nil, message)
			a.Flush(time.Now())
			out.Send(nil, message)
			in.Close()
			out.Close()
			b.take(b.Poll(0, time.Now()))
		}
		drive(t, "the queue pairs to go", func() bool { return a.QueuePairs() == 1 && b.QueuePairs() == 1 }, a, b)
		b.packets = nil
		out, _ := a.connect(b)
		a.deliver(out, b, "afterwards")
		toB.Send(nil, message[:100])
	})
	if after, filesAfter := held(); after != resources || filesAfter != files {
		t.Errorf("before, %d files and\n%s\nafter, %d files and\n%s", files, resources, filesAfter, after)
	}
}
