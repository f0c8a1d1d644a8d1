// Package capture dresses messages up as packets that Wireshark can decode.
//
// The daemon sees whole messages and not the wire, so the frames are a
// reconstruction: payloads, addresses and keys are real, sequence numbers and MAC
// addresses are made up, and there are no acknowledgements. A connection's
// message is not cut at the path MTU, because Wireshark does not put the parts
// together again and calls a cut UDP packet malformed.
package capture

import (
	"encoding/binary"
	"hash/crc32"
	"time"

	"ipoibd/internal/wire"
)

var (
	be = binary.BigEndian
	le = binary.LittleEndian
)

// Message is one message that was sent or received.
type Message struct {
	Time      time.Time
	From, To  End
	PKey      wire.PKey
	QKey      uint32
	Connected bool
	Payload   []byte // a MAD for queue pair 1, else from the IPoIB header on
}

// End is a message's source or destination. What is not known is left zero.
type End struct {
	GID wire.GID
	LID wire.LID
	QPN wire.QPN
}

const (
	opSendFirst  = 0x00
	opSendMiddle = 0x01
	opSendLast   = 0x02
	opSendOnly   = 0x04
	opUDSendOnly = 0x64

	// maxPayload keeps every frame within the 65535 bytes that readers expect.
	maxPayload = 65456

	icrcLen  = 4
	hopLimit = 64
	// unknownQPN stands in for 0, which would be decoded as subnet management.
	unknownQPN wire.QPN = 0xfffffe
)

// Framer turns messages into frames.
type Framer struct {
	infiniBand bool
	psn        uint32
}

// NewFramer returns a Framer of ERF InfiniBand records, or else of Ethernet
// frames that hold RoCEv2.
func NewFramer(infiniBand bool) *Framer { return &Framer{infiniBand: infiniBand} }

// Frames emits a message's frames, which emit may keep. Only a connection's
// very largest messages take more than one.
func (f *Framer) Frames(m Message, emit func(frame []byte)) {
	rest := m.Payload
	for first := true; first || len(rest) > 0; first = false {
		payload := rest[:min(len(rest), maxPayload)]
		rest = rest[len(payload):]
		packet := f.transport(m, opcode(m.Connected, first, len(rest) == 0), payload)
		if f.infiniBand {
			emit(erfRecord(m, packet))
		} else {
			emit(roceFrame(m, packet))
		}
		if !m.Connected {
			return
		}
	}
}

func opcode(connected, first, last bool) byte {
	switch {
	case !connected:
		return opUDSendOnly
	case first && last:
		return opSendOnly
	case first:
		return opSendFirst
	case last:
		return opSendLast
	}
	return opSendMiddle
}

// transport returns a packet from its BTH to its padding.
func (f *Framer) transport(m Message, opcode byte, payload []byte) []byte {
	pad := -len(payload) & 3
	b := append(make([]byte, 0, 20+len(payload)+pad), opcode, byte(pad)<<4)
	b = be.AppendUint16(b, uint16(m.PKey))
	b = be.AppendUint32(b, knownQPN(m.To.QPN))
	b = be.AppendUint32(b, f.psn)
	f.psn = (f.psn + 1) & 0xffffff
	if !m.Connected {
		b = be.AppendUint32(be.AppendUint32(b, m.QKey), knownQPN(m.From.QPN))
	}
	return append(append(b, payload...), make([]byte, pad)...)
}

func knownQPN(qpn wire.QPN) uint32 {
	if qpn == 0 {
		qpn = unknownQPN
	}
	return uint32(qpn)
}

// icrc is the invariant CRC of a packet. In headers, which precede the BTH, the
// fields that may change on the way must have been set to ones.
func icrc(headers, packet []byte) uint32 {
	crc := crc32.ChecksumIEEE(headers)
	for _, part := range [][]byte{packet[:4], {0xff}, packet[5:]} {
		crc = crc32.Update(crc, crc32.IEEETable, part)
	}
	return crc
}

// ones returns b with the bytes at the given offsets set to all ones.
func ones(b []byte, offsets ...int) []byte {
	for _, i := range offsets {
		b[i] = 0xff
	}
	return b
}

// appendGlobal appends a GRH or an IPv6 header, which are laid out alike.
func appendGlobal(b []byte, from, to wire.GID, next byte, length int) []byte {
	b = be.AppendUint16(append(b, 0x60, 0, 0, 0), uint16(length))
	return append(append(append(b, next, hopLimit), from[:]...), to[:]...)
}

// invariantGlobal is what the ICRC covers up to the end of such a header.
func invariantGlobal(header []byte) []byte {
	b := afterMaskedLRH(header)
	ones(b[lrhLen:], 1, 2, 3, 7)[0] |= 0x0f
	return b
}

// afterMaskedLRH copies a network header behind the ones that stand for the LRH.
func afterMaskedLRH(header []byte) []byte {
	return append(be.AppendUint64(nil, 1<<64-1), header...)
}
