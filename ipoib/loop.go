package ipoib

import "time"

// readiness says what may have something to read.
type readiness struct {
	woken, stack, device bool
	adapter              uint // a bit for each of the endpoint's files
}

// sleeper is how the loop waits between turns.
type sleeper interface {
	// sleep returns when something is readable or at the deadline, if there is one.
	sleep(e *engine, watchDevice bool, deadline time.Time) readiness
	// wake makes sleep report woken. Any goroutine may call it.
	wake()
	close()
}

func start(e *engine, s sleeper) *Interface {
	i := &Interface{engine: e, sleeper: s, done: make(chan struct{})}
	go i.loop()
	return i
}

// loop carries all of the interface's packets. Serving both directions from it means
// that a reply, which the kernel often makes inside our TUN write, leaves in the
// same turn, and that nothing needs a lock.
func (i *Interface) loop() {
	e := i.engine
	defer i.end()
	for !e.link.Closed() {
		watchDevice, deadline := e.nextTurn()
		ready := i.sleeper.sleep(e, watchDevice, deadline)
		if ready.woken {
			i.mu.Lock()
			e.tasks.tasks, i.requests = append(e.tasks.tasks, i.requests...), nil
			i.mu.Unlock()
		}
		e.turn(ready, time.Now())
	}
}

func (i *Interface) end() {
	i.engine.release()
	i.mu.Lock()
	i.ended, i.requests = true, nil
	i.mu.Unlock()
	i.sleeper.close()
	close(i.done)
}
