// Package ipoib gives a host an IP-over-InfiniBand interface behind a TUN
// device, on InfiniBand, on RoCE or on an embedded adapter that needs no
// hardware, and switches it between datagram and connected mode under load.
//
// Open needs CAP_NET_ADMIN. An Interface's methods are safe for concurrent use.
package ipoib

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// ErrClosed is returned by the methods of an interface that has ended.
var ErrClosed = errors.New("the interface is closed")

// Interface is a running interface.
type Interface struct {
	engine  *engine // belongs to the loop's goroutine until done is closed
	sleeper sleeper
	done    chan struct{}

	mu       sync.Mutex
	requests []task
	ended    bool
}

// task runs on the loop's goroutine after every turn, until it reports that it
// has finished.
type task func(e *engine, now time.Time) (finished bool)

// await has the loop run t until it finishes, the context ends or the interface
// does. Once await has returned, t does not run again.
func (i *Interface) await(ctx context.Context, t task) error {
	result := make(chan error, 1)
	i.submit(func(e *engine, now time.Time) bool {
		switch {
		case t(e, now):
			result <- nil
		case ctx.Err() != nil:
			result <- ctx.Err()
		default:
			return false
		}
		return true
	})
	defer context.AfterFunc(ctx, func() { i.submit(nil) })()
	select {
	case err := <-result:
		return err
	case <-i.done:
		return ErrClosed
	}
}

// do has the loop run f once.
func (i *Interface) do(f func(e *engine, now time.Time)) error {
	return i.await(context.Background(), func(e *engine, now time.Time) bool {
		f(e, now)
		return true
	})
}

// submit wakes the loop, with a new task unless t is nil.
func (i *Interface) submit(t task) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ended {
		return
	}
	if t != nil {
		i.requests = append(i.requests, t)
	}
	i.sleeper.wake()
}

// WaitUp returns once the interface carries traffic and its neighbours have been
// told of its addresses. If ctx ends first, the error says what it waits for.
func (i *Interface) WaitUp(ctx context.Context) error {
	var waiting string
	err := i.await(ctx, func(e *engine, _ time.Time) bool {
		waiting = e.waitingToStart()
		return waiting == ""
	})
	switch {
	case errors.Is(err, ErrClosed) && i.Err() != nil:
		return i.Err()
	case err != nil && !errors.Is(err, ErrClosed):
		return &waitError{waiting, err}
	}
	return err
}

type waitError struct {
	waiting string
	cause   error
}

func (w *waitError) Error() string { return "still waiting for " + w.waiting }
func (w *waitError) Unwrap() error { return w.cause }

// SetMode changes how the interface sends, and discards no packet in doing so.
// It returns when every peer in use has been moved, or after two seconds with
// those that have not answered. If a later call asks for the other mode
// meanwhile, this one returns at once and reports that mode.
func (i *Interface) SetMode(ctx context.Context, mode Mode) (Switch, error) {
	var (
		outcome Switch
		invalid error
		started bool
		number  uint64
	)
	err := i.await(ctx, func(e *engine, now time.Time) bool {
		if !started {
			settings := e.settings
			settings.Mode = mode
			invalid = e.tune(settings, now)
			started, number = true, e.switching.number
		}
		if invalid == nil && e.switching.phase != settled && e.switching.number == number {
			return false
		}
		outcome = e.switchOutcome()
		return true
	})
	return outcome, errors.Join(err, invalid)
}

// Settings returns the settings in force.
func (i *Interface) Settings() (s Settings, err error) {
	err = i.do(func(e *engine, _ time.Time) { s = e.settings.Clone() })
	return s, err
}

// Tune applies what change does to the settings in force: all of it or, with an
// error, none. A new mode starts a switch, which Tune does not wait for. Traffic
// waits while change runs, so it must be quick and must not call the interface.
func (i *Interface) Tune(change func(*Settings)) error {
	var invalid error
	err := i.do(func(e *engine, now time.Time) {
		settings := e.settings.Clone()
		change(&settings)
		invalid = e.tune(settings.Clone(), now)
	})
	return errors.Join(err, invalid)
}

// Status returns a snapshot of the interface.
func (i *Interface) Status() (s Status, err error) {
	err = i.do(func(e *engine, _ time.Time) { s = e.status() })
	sortPeers(s.Peers) // here, where it holds up no traffic
	return s, err
}

// FlushNeighbours forgets what is known of every IP address on the link. Each is
// asked for again when next used, while its packets wait.
func (i *Interface) FlushNeighbours() error {
	return i.do(func(e *engine, _ time.Time) { e.neighbours.Flush() })
}

// Done is closed when the interface has ended and everything is released.
func (i *Interface) Done() <-chan struct{} { return i.done }

// Err says why the interface ended by itself, for example because its device was
// deleted. It is nil before Done is closed, and after Close.
func (i *Interface) Err() error {
	select {
	case <-i.done:
		return i.engine.fatal
	default:
		return nil
	}
}

// Close lets pending packets leave, tells the peers and the fabric, and removes
// the device. It waits for no answer for more than a second.
func (i *Interface) Close() error {
	i.submit(func(e *engine, now time.Time) bool {
		e.shutDown(now)
		return true
	})
	<-i.done
	if err := i.engine.closeErr; err != nil {
		return fmt.Errorf("closing %s: %w", i.engine.name, err)
	}
	return nil
}

// Summary is Status without its lists of addresses, groups and peers. Its cost
// does not grow with them.
func (i *Interface) Summary() (Status, error) {
	s, err := i.Status()
	s.Addresses, s.Groups, s.Peers = nil, nil, nil
	return s, err
}
