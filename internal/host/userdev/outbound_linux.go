package userdev

import (
	"encoding/binary"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// outboundBytes is the size of each of the two buffers: what the loop reads in a turn.
const outboundBytes = 256 << 10

var eventfdOne = binary.NativeEndian.AppendUint64(nil, 1)

// outbound is the queue from the reader to the loop. A full queue makes the reader
// wait, which slows the stack's senders and loses nothing.
type outbound struct {
	eventfd  int     // readable from a push until a pop finds the queue empty
	draining buffer  // the loop's alone
	count    [8]byte // where the loop reads the eventfd into

	mu         sync.Mutex
	room       sync.Cond // tells the reader that filling was emptied
	filling    buffer
	signalled  bool  // the eventfd is readable
	discarding bool  // the loop reads no more
	err        error // why the reader has ended
}

func newOutbound() (*outbound, error) {
	eventfd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("making an eventfd: %w", err)
	}
	q := &outbound{eventfd: eventfd, draining: newBuffer(outboundBytes), filling: newBuffer(outboundBytes)}
	q.room.L = &q.mu
	return q, nil
}

// push copies ip to the queue, when there is room for it.
func (q *outbound) push(ip []byte) {
	q.mu.Lock()
	for !q.discarding && !q.filling.push(ip) {
		q.room.Wait()
	}
	q.unlockAndSignal()
}

// fail makes pop return err after the packets that are queued.
func (q *outbound) fail(err error) {
	q.mu.Lock()
	q.err = err
	q.unlockAndSignal()
}

// unlockAndSignal writes to the eventfd outside the lock, because the loop that it
// wakes wants the lock at once.
func (q *outbound) unlockAndSignal() {
	signalled := q.signalled
	q.signalled = true
	q.mu.Unlock()
	if !signalled {
		_, _ = unix.Write(q.eventfd, eventfdOne) // fails only if the count overflows
	}
}

// pop lends the next packet until the next call. It returns nil if none waits.
func (q *outbound) pop() ([]byte, error) {
	if q.draining.empty() {
		if err := q.refill(); q.draining.empty() {
			return nil, err
		}
	}
	return q.draining.pop()[offset:], nil
}

func (q *outbound) refill() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.draining.refill(&q.filling)
	q.room.Signal()
	if q.draining.empty() && q.signalled && q.err == nil {
		// If the reader's write is still to come, the read fails, and a later pop
		// clears the eventfd.
		_, err := unix.Read(q.eventfd, q.count[:])
		q.signalled = err != nil
	}
	return q.err
}

// discard makes push drop its packet, and never wait again.
func (q *outbound) discard() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.discarding = true
	q.room.Signal()
}

// close frees the eventfd. The reader must have ended.
func (q *outbound) close() { _ = unix.Close(q.eventfd) }
