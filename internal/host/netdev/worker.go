package netdev

import "time"

// A job runs on a worker, and returns what the loop is to do with its result.
type job func() (finish func(now time.Time))

// worker is a goroutine that runs jobs in order.
type worker struct {
	jobs    chan job
	results chan func(time.Time)
	quit    chan struct{}
	ended   chan struct{}
}

// startWorker makes a worker. So that neither side ever waits for the other, the
// caller must keep at most capacity jobs unfinished.
func startWorker(capacity int, wake func()) *worker {
	w := &worker{
		jobs: make(chan job, capacity), results: make(chan func(time.Time), capacity),
		quit: make(chan struct{}), ended: make(chan struct{}),
	}
	go w.run(wake)
	return w
}

func (w *worker) run(wake func()) {
	defer close(w.ended)
	for {
		select {
		case <-w.quit:
			return
		case do := <-w.jobs:
			w.results <- do()
			// The loop does not sleep while an earlier result waits.
			if w.ready() <= 1 {
				wake()
			}
		}
	}
}

// ready counts the results that wait for the loop.
func (w *worker) ready() int { return len(w.results) }

// finish takes in n results, which must be ready.
func (w *worker) finish(n int, now time.Time) {
	for range n {
		(<-w.results)(now)
	}
}

func (w *worker) stop() {
	if w != nil {
		close(w.quit)
		<-w.ended
	}
}
