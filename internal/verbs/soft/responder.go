package soft

import (
	"errors"
	"fmt"

	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/verbs/soft/roce"
	"ipoibd/internal/wire"
)

const (
	// noReply stands for nothing owed. No reply of ours has this syndrome.
	noReply roce.Syndrome = 0
	// notReady asks the sender to wait for 20.48 ms, so that six retries outlast
	// a time slice of whoever holds the buffers.
	notReady = roce.RNR | 22
)

var errAbandoned = errors.New("the peer stopped in the middle of a message")

// responder is the receiving half of a connection.
type responder struct {
	expected uint32
	received uint64
	partial  *buffer       // the message being put together
	reply    roce.Syndrome // owed at the next Flush

	gap    bool   // a NAK for expected is owed or has left,
	latest uint32 // and this is the last PSN seen since
}

func (c *conn) Received() uint64 { return c.received }

func (c *conn) receiveRequest(h *roce.Header, payload []byte) {
	switch distance := roce.Distance(h.PSN, c.expected); {
	case distance < 0:
		c.e.counters.Drop(stats.DropDuplicate)
		if c.reply == noReply {
			c.owe(roce.ACK)
		}
	case distance > 0:
		c.e.counters.Drop(stats.DropOutOfSequence)
		// One NAK for each pass of the sender's. A PSN that does not rise shows a
		// new pass, in which the missing packet was lost again, or a probe.
		if !c.gap || roce.Distance(h.PSN, c.latest) <= 0 {
			c.owe(roce.NAKSequence)
		}
		c.gap, c.latest = true, h.PSN
	case !c.fits(h.Opcode, len(payload)):
		c.e.counters.Drop(stats.DropBadTransport)
		c.reply = roce.NAKInvalidRequest
		c.fail(fmt.Errorf("the peer sent an invalid request: opcode 0x%02x with %d bytes", uint8(h.Opcode), len(payload)))
	case h.Opcode == roce.SendFirst && !c.takeBuffer():
		c.e.counters.Drop(stats.DropNoReceiveBuffer)
		c.owe(notReady)
		c.gap, c.latest = true, h.PSN
	default:
		c.accept(h, payload)
	}
}

// fits reports whether a packet of this kind and length may come next.
func (c *conn) fits(opcode roce.Opcode, n int) bool {
	continues := c.partial != nil && len(c.partial.data)+n <= wire.MaxMessage
	switch opcode {
	case roce.SendOnly:
		return c.partial == nil && n <= c.mtu
	case roce.SendFirst:
		return c.partial == nil && n == c.mtu
	case roce.SendMiddle:
		return continues && n == c.mtu
	case roce.SendLast:
		return continues && n > 0 && n <= c.mtu
	}
	return false
}

// takeBuffer finds room for a message. When there is none, it breaks the
// connection that has sat longest on a buffer, if its sender must have given up.
func (c *conn) takeBuffer() bool {
	pool := &c.e.buffers
	if pool.exhausted() {
		stalest := pool.held.Front()
		if stalest == nil || c.e.now.Sub(stalest.takenAt) < 2*giveUpAfter {
			return false
		}
		stalest.holder.fail(errAbandoned)
	}
	c.partial = pool.take(c, c.e.now)
	return true
}

func (c *conn) accept(h *roce.Header, payload []byte) {
	c.expected++
	c.gap = false
	if h.AckRequest || c.reply != noReply {
		c.owe(roce.ACK)
	}
	if h.Opcode != roce.SendOnly {
		c.partial.data = append(c.partial.data, payload...)
		if h.Opcode != roce.SendLast {
			return
		}
		payload, c.partial = c.e.buffers.lend(c.partial), nil
	}
	c.received++
	c.e.batch.Packets = append(c.e.batch.Packets, verbs.Packet{Data: payload, Connected: true, Conn: c})
}

// owe replaces the reply that is owed: each covers all that came before it.
func (c *conn) owe(reply roce.Syndrome) {
	c.reply = reply
	c.touch()
}

func (c *conn) sendReply() {
	if c.reply == noReply {
		return
	}
	h := roce.Header{
		Opcode: roce.Acknowledge, PKey: c.pkey, QPN: c.remoteQPN, PSN: c.expected,
		Syndrome: c.reply, MSN: uint32(c.received),
	}
	if c.reply == roce.ACK {
		h.PSN--
	}
	if c.e.out.add(c.remote, &h, nil, nil, true) {
		c.reply = noReply
	}
}
