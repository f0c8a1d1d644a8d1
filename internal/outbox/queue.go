package outbox

import (
	"math/bits"
	"sync"

	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
)

// Queue holds copies of packets that cannot leave yet, oldest first. An empty
// one holds no memory. Make one with Outbox.NewQueue.
type Queue struct {
	box         *Outbox
	limit       *int
	low         bool
	full        stats.Drop
	first, last *item
	bytes       int
}

// NewQueue returns a queue that holds up to *limit bytes, and counts what it
// has to refuse as full.
func (o *Outbox) NewQueue(limit *int, full stats.Drop) Queue {
	return Queue{box: o, limit: limit, full: full}
}

// NewLowQueue is NewQueue for destinations that may not exist. Together they
// leave half the budget to the others, whatever a sweep of addresses sends.
func (o *Outbox) NewLowQueue(limit *int, full stats.Drop) Queue {
	return Queue{box: o, limit: limit, low: true, full: full}
}

// Empty reports whether nothing waits.
func (q *Queue) Empty() bool { return q.first == nil }

// Bytes returns the memory that the waiting packets take.
func (q *Queue) Bytes() int { return q.bytes }

// Push keeps a copy of p, or counts it as dropped.
func (q *Queue) Push(p packet.Packet) {
	if it := q.admit(nil, p.Data); it != nil {
		it.Offload = p.Offload
		q.insertAfter(q.last, it)
	}
}

// Each empties the queue into use, which must not keep the packet.
func (q *Queue) Each(use func(packet.Packet)) {
	for !q.Empty() {
		it := q.pop()
		use(it.Packet)
		it.free()
	}
}

// Discard empties the queue and counts each packet as dropped.
func (q *Queue) Discard(reason stats.Drop) {
	for !q.Empty() {
		q.pop().free()
		q.box.stats.Drop(reason)
	}
}

// admit copies head and body into an item if there is room for it. No queue may
// outgrow what is left for all, so stalled peers never crowd out a live one.
func (q *Queue) admit(head, body []byte) *item {
	class := sizeClass(len(head) + len(body))
	if after := q.bytes + smallestItem<<class; after > *q.limit || after > q.box.room || q.low && after > q.box.lowRoom {
		q.box.stats.Drop(q.full)
		return nil
	}
	it, _ := items[class].Get().(*item)
	if it == nil {
		it = &item{Packet: packet.Packet{Data: make([]byte, 0, smallestItem<<class)}}
	}
	it.Packet = packet.Packet{Data: append(append(it.Data[:0], head...), body...)}
	return it
}

// insertAfter links it in behind before, or at the front if that is nil.
func (q *Queue) insertAfter(before, it *item) {
	link := &q.first
	if before != nil {
		link = &before.next
	}
	it.next, *link = *link, it
	if it.next == nil {
		q.last = it
	}
	q.charge(cap(it.Data))
}

func (q *Queue) charge(bytes int) {
	q.bytes += bytes
	q.box.room -= bytes
	if q.low {
		q.box.lowRoom -= bytes
	}
}

func (q *Queue) pop() *item {
	it := q.first
	if q.first = it.next; q.first == nil {
		q.last = nil
	}
	q.charge(-cap(it.Data))
	return it
}

type item struct {
	packet.Packet
	next *item
}

const smallestItem = 256

// items recycles buffers by size class. Queues bound how many are in use, and
// the collector takes back the rest after a burst.
var items [10]sync.Pool

func sizeClass(n int) int { return bits.Len(uint(max(n, 1)-1) / smallestItem) }

func (it *item) free() {
	it.next = nil
	items[sizeClass(cap(it.Data))].Put(it)
}
