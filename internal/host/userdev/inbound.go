package userdev

import "sync"

// inboundBytes is the size of each of the two buffers. It holds the largest TCP
// window that netstack offers by default.
const inboundBytes = 4 << 20

// inbound is the queue from the loop to the writer. The loop cannot wait, so a
// full queue refuses packets.
type inbound struct {
	ready    chan struct{} // tells the writer to look
	pushed   bool          // since the last flush; the loop's alone
	draining buffer        // the writer's alone

	mu      sync.Mutex
	filling buffer
}

func newInbound() *inbound {
	return &inbound{ready: make(chan struct{}, 1), draining: newBuffer(inboundBytes), filling: newBuffer(inboundBytes)}
}

// push copies ip to the queue, and reports false if that is full.
func (q *inbound) push(ip []byte) bool {
	q.pushed = true
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.filling.push(ip)
}

// flush wakes the writer, once for a whole batch.
func (q *inbound) flush() {
	if !q.pushed {
		return
	}
	q.pushed = false
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// pop waits for a packet, and lends it with its offset bytes until the next call.
// It returns nil once stop is closed.
func (q *inbound) pop(stop <-chan struct{}) []byte {
	for q.draining.empty() {
		select {
		case <-stop:
			return nil
		case <-q.ready:
		}
		q.mu.Lock()
		q.draining.refill(&q.filling)
		q.mu.Unlock()
	}
	select {
	case <-stop:
		return nil
	default:
		return q.draining.pop()
	}
}
