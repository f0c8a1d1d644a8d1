// Package outbox fits IP packets to a path, hands them to the adapter, and
// keeps those that have to wait. Peers, groups and unresolved neighbours all
// queue here, against one budget.
package outbox

import (
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// Budget bounds the bytes in all of an interface's queues together. One queue can
// have half of it. Go's garbage collector lets the heap reach twice this.
const Budget = 24 << 20

var (
	headerIPv4 = wire.AppendHeader(nil, wire.TypeIPv4)
	headerIPv6 = wire.AppendHeader(nil, wire.TypeIPv6)
)

// Lane is a way out of the interface.
type Lane struct {
	Sender verbs.Sender
	MTU    int         // for IP
	Count  stats.Count // what a packet on this lane counts as
	To     wire.ID
	LID    wire.LID
	Sent   int // IP packets that the adapter has accepted
}

// Outbox is what an interface's queues share.
type Outbox struct {
	observe func(lane *Lane, head, body []byte)
	stats   *stats.Set
	cutter  packet.Cutter
	// What is left of the budget, and of the low queues' half of it.
	room, lowRoom int
}

// New returns an outbox whose fragment identifiers start at seed.
func New(counters *stats.Set, seed uint32) *Outbox {
	o := &Outbox{stats: counters, room: Budget, lowRoom: Budget / 2}
	o.cutter.Seed(seed)
	return o
}

// SetObserver shows observe each message that the adapter accepts. Nil stops that.
func (o *Outbox) SetObserver(observe func(lane *Lane, head, body []byte)) { o.observe = observe }

// SendControl sends one of the link's own messages to a datagram lane's address,
// past any queue. If it is dropped, its protocol repeats it.
func (o *Outbox) SendControl(lane *Lane, to verbs.Address, message []byte) {
	if !to.SendControl(message) {
		o.stats.Drop(stats.DropSendQueueFull)
	} else if o.observe != nil {
		o.observe(lane, message, nil)
	}
}

// Send puts p on the lane, or behind the packets that already wait for it.
func (q *Queue) Send(lane *Lane, p packet.Packet) {
	if q.Empty() {
		q.cut(lane, p)
	} else {
		q.Push(p)
	}
}

// Drain sends what waits until the lane is full, and reports whether any left.
func (q *Queue) Drain(lane *Lane) (progress bool) {
	for !q.Empty() {
		if p := q.first.Packet; p.Offload == (packet.Offload{}) && len(p.Data) <= lane.MTU {
			if !q.box.post(lane, linkHeader(p), p.Data) {
				return progress
			}
			q.pop().free()
		} else {
			it := q.pop()
			q.cut(lane, it.Packet)
			it.free()
		}
		progress = true
	}
	return progress
}

// cut sends p as segments or fragments that fit the lane. Those that it has no
// room for go to the front of the queue, with headers and checksums done, so that
// trying them again costs nothing.
func (q *Queue) cut(lane *Lane, p packet.Packet) {
	cutter := &q.box.cutter
	if !cutter.Reset(p, linkHeader(p), lane.MTU) {
		q.box.stats.Drop(stats.DropTooBig) // its headers alone exceed the path
		return
	}
	if cutter.Fragmenting() {
		q.box.stats.Add(stats.Fragmented, 1)
	}
	head, body, more := cutter.Next()
	for more && q.box.post(lane, head, body) {
		head, body, more = cutter.Next()
	}
	for before := (*item)(nil); more; head, body, more = cutter.Next() {
		if it := q.admit(head[wire.HeaderLen:], body); it != nil {
			q.insertAfter(before, it)
			before = it
		}
	}
}

func (o *Outbox) post(lane *Lane, head, body []byte) bool {
	if !lane.Sender.Send(head, body) {
		return false
	}
	lane.Sent++
	o.stats.Add(lane.Count, 1)
	o.stats.Add(stats.TxBytes, len(head)+len(body)-wire.HeaderLen)
	if o.observe != nil {
		o.observe(lane, head, body)
	}
	return true
}

func linkHeader(p packet.Packet) []byte {
	if p.Is4() {
		return headerIPv4
	}
	return headerIPv6
}
