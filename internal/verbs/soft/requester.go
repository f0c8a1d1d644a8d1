package soft

import (
	"errors"
	"fmt"
	"time"

	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/verbs/slab"
	"ipoibd/internal/verbs/soft/roce"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

const (
	// A connection fails when it has gone both this long and this many tries
	// without progress. Time alone would fail it whenever we were suspended.
	giveUpAfter = 2 * time.Second
	giveUpTries = 7
	// eagerTries is how often a NAK for the same packet is obeyed at once.
	eagerTries = 3
	// ackInterval bounds the run of packets that ask for no acknowledgement.
	ackInterval = 32
	endlessRNR  = 7
)

var (
	errNoProgress = errors.New("the peer acknowledged nothing for 2 s")
	errNotReady   = errors.New("the peer had no receive buffer, and its RNR retries are spent")
)

// message is one accepted message, in its connection's list.
type message struct {
	slab.Message
	psn, end uint32 // of its first packet, and after its last
	next     *message
}

// requester is the sending half of a connection: go-back-N. Its PSNs count on
// past 24 bits, and unacked <= next <= highest <= tail.
type requester struct {
	sends       bool
	share       slab.Share
	first, last *message
	cursor      *message // holds next, or nil if all has been sent
	newest      *message // holds next-1, while any packet is in flight

	unacked uint32 // the oldest packet without an acknowledgement
	next    uint32 // the next to send
	highest uint32 // the first that has never been sent
	tail    uint32 // the first of the next message accepted

	retransmits uint64

	window window
	clock  roundTrip
	timer  when.Timer[*conn]
	paused bool // until the timer fires

	waitingSince     time.Time // zero once there has been progress
	tries            int       // since then
	rnrLimit, rnrNAK uint8
}

func (r *requester) startSending(p verbs.ConnParams) {
	r.sends, r.rnrLimit = p.Sends, p.RNRRetries
	r.unacked, r.next, r.highest, r.tail = p.SendPSN, p.SendPSN, p.SendPSN, p.SendPSN
	r.window.init(p.Path.MTU)
}

func (r *requester) inFlight() int { return int(r.next - r.unacked) }

func (r *requester) maySend() bool {
	return r.cursor != nil && !r.paused && r.inFlight() < r.window.size
}

func (c *conn) Pending() int        { return c.share.Messages() }
func (c *conn) Retransmits() uint64 { return c.retransmits }

func (c *conn) Send(head, body []byte) bool {
	e := c.e
	if c.state != connected || !c.sends {
		return false
	}
	if len(head)+len(body) > wire.MaxMessage {
		e.counters.Drop(stats.DropSendFailed)
		return true // it would never find room
	}
	// What we accept must drain before a switch, and is lost if the connection
	// breaks. One window beyond the one in flight is enough to keep it busy.
	if int(c.tail-c.unacked) >= 2*c.window.size {
		return false
	}
	stored, ok := e.memory.Put(&c.share, head, body)
	if !ok {
		return false
	}
	for int(stored.ID) >= len(e.messages) {
		e.messages = append(e.messages, new(message))
	}
	m := e.messages[stored.ID]
	*m = message{Message: stored, psn: c.tail, end: c.tail + uint32(max(1, (stored.Len()+c.mtu-1)/c.mtu))}
	if c.first == nil {
		c.first = m
	} else {
		c.last.next = m
	}
	c.last, c.tail = m, m.end
	if c.cursor == nil {
		c.cursor = m
	}
	c.touch()
	c.transmit() // now, to keep its place among datagrams
	return true
}

// transmit sends as much as the window and the outbox allow.
func (c *conn) transmit() {
	for c.maySend() {
		m, psn := c.cursor, c.next
		ask := psn+1 == m.end || c.inFlight()+1 == c.window.size || psn%ackInterval == 0
		if !c.emit(m, psn, ask) {
			return
		}
		if ask {
			c.clock.start(psn)
		}
		if psn == c.highest {
			c.highest++
		}
		if c.newest, c.next = m, psn+1; c.next == m.end {
			c.cursor = m.next
		}
	}
	if c.cursor != nil && !c.paused {
		c.window.filled = true
	}
}

// emit queues one packet of m.
func (c *conn) emit(m *message, psn uint32, ask bool) bool {
	h := roce.Header{Opcode: roce.SendOpcode(psn == m.psn, psn+1 == m.end), AckRequest: ask, PKey: c.pkey, QPN: c.remoteQPN, PSN: psn}
	from := int(psn-m.psn) * c.mtu
	to := from + c.mtu
	if !c.e.out.add(c.remote, &h, clip(m.Head, from, to), clip(m.Body, from-len(m.Head), to-len(m.Head)), false) {
		return false
	}
	if psn != c.highest {
		c.retransmits++
		c.e.counters.Add(stats.Retransmits, 1)
	}
	return true
}

// clip returns the part of b[from:to] that exists.
func clip(b []byte, from, to int) []byte {
	return b[min(max(from, 0), len(b)):min(max(to, 0), len(b))]
}

// armTimer runs in Flush, which is when packets leave and the time is known.
func (c *conn) armTimer() {
	now := c.e.now
	c.clock.stamp(now)
	if c.first == nil || !c.timer.At().IsZero() {
		return
	}
	if c.waitingSince.IsZero() {
		c.waitingSince = now
	}
	c.e.timers.Set(&c.timer, c, now.Add(c.clock.timeout(now, c.e.random)))
}

func (c *conn) receiveReply(h *roce.Header) {
	// An ACK covers its own PSN, and a NAK all before its own.
	distance := roce.Distance(h.PSN, c.unacked)
	covered := distance
	if h.Syndrome.IsACK() {
		covered++
	}
	if covered < 0 {
		return // overtaken by a later one
	}
	if distance >= int(c.highest-c.unacked) {
		c.e.counters.Drop(stats.DropBadTransport)
		return
	}
	if covered > 0 {
		c.advance(covered)
	}
	switch s := h.Syndrome; {
	case s.IsACK():
	case s.IsRNR():
		c.notReady(s.RNRWait())
	case s == roce.NAKSequence:
		c.lost()
	case s >= roce.NAKInvalidRequest && s <= roce.NAKOperation:
		c.fail(fmt.Errorf("the peer refused a message with NAK 0x%02x", uint8(s)))
	default:
		c.e.counters.Drop(stats.DropBadTransport)
	}
}

// advance completes the n oldest packets.
func (c *conn) advance(n int) {
	overtakes := n >= c.inFlight()
	c.unacked += uint32(n)
	for c.first != nil && roce.Distance(c.first.end, c.unacked) <= 0 {
		c.e.memory.Release(c.first.ID)
		c.first = c.first.next
	}
	if overtakes {
		c.next, c.cursor = c.unacked, c.first
	}
	c.window.grow(n, c.unacked)
	c.clock.acknowledged(c.unacked, c.e.now)
	c.waitingSince, c.tries, c.rnrNAK, c.paused = time.Time{}, 0, 0, false
	c.restartTimer()
}

// restartTimer leaves it to Flush to send, and to set the timer afresh.
func (c *conn) restartTimer() {
	c.e.timers.Stop(&c.timer)
	if c.first != nil {
		c.touch()
	}
}

func (c *conn) goBack() {
	c.next, c.cursor = c.unacked, c.first
	c.clock.cancel()
}

func (c *conn) pause(wait time.Duration) {
	c.paused = true
	c.e.timers.Set(&c.timer, c, c.e.now.Add(wait))
}

func (c *conn) slowDown() { c.window.shrink(c.highest) }

// lost obeys a sequence NAK. One that names the same packet again and again
// means that it exceeds the path MTU, and fast retransmission would flood the path.
func (c *conn) lost() {
	if c.paused || c.inFlight() == 0 || c.givesUp() {
		return
	}
	c.slowDown()
	c.goBack()
	if c.tries > eagerTries {
		c.pause(c.clock.timeout(c.e.now, c.e.random))
		c.clock.backOff()
		return
	}
	c.clock.sawLoss(c.e.now)
	c.restartTimer()
}

func (c *conn) notReady(wait time.Duration) {
	if c.paused {
		return
	}
	if c.rnrLimit < endlessRNR {
		if c.rnrNAK++; c.rnrNAK > c.rnrLimit {
			c.fail(errNotReady)
			return
		}
	}
	c.e.counters.Add(stats.RNRWaits, 1)
	c.waitingSince, c.tries = time.Time{}, 0 // an RNR NAK shows that the peer is alive
	c.slowDown()
	c.goBack()
	c.pause(wait)
}

// timeOut probes rather than going back, because on a busy host most time-outs
// are false. It repeats the oldest packet, which any responder must answer, and
// the newest, which draws a NAK if anything between them is missing.
func (c *conn) timeOut() {
	c.touch()
	if c.paused {
		c.paused = false
		return
	}
	c.e.counters.Add(stats.AckTimeouts, 1)
	if c.givesUp() {
		return
	}
	c.clock.timedOut(c.e.now)
	if c.inFlight() > 0 {
		c.emit(c.first, c.unacked, true)
	}
	if c.inFlight() > 1 {
		c.emit(c.newest, c.next-1, true)
	}
}

// givesUp counts a try, and fails the connection if it was the last.
func (c *conn) givesUp() bool {
	c.tries++
	if c.waitingSince.IsZero() {
		c.waitingSince = c.e.now
	}
	if c.tries <= giveUpTries || c.e.now.Sub(c.waitingSince) < giveUpAfter {
		return false
	}
	c.fail(errNoProgress)
	return true
}

func (c *conn) dropQueue() {
	for ; c.first != nil; c.first = c.first.next {
		c.e.memory.Release(c.first.ID)
		c.e.counters.Drop(stats.DropConnectionLost)
	}
	c.cursor = nil
}
