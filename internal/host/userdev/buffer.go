package userdev

import "encoding/binary"

// offset is the room before each packet that a wireguard/tun Device may write to.
// Linux's needs 10 bytes for its virtio header.
const offset = 16

// buffer holds packets end to end, so that its limit is in bytes whatever the MTU.
// Each follows offset bytes, which hold its length until it is popped.
type buffer struct {
	data []byte
	next int // where the first packet that was not popped starts
}

func newBuffer(size int) buffer { return buffer{data: make([]byte, 0, size)} }

func (b *buffer) empty() bool { return b.next == len(b.data) }

// push copies ip to the end, and reports false if there is no room for it.
func (b *buffer) push(ip []byte) bool {
	start := len(b.data)
	if start+offset+len(ip) > cap(b.data) {
		return false
	}
	b.data = append(b.data[:start+offset], ip...)
	binary.NativeEndian.PutUint32(b.data[start:], uint32(len(ip)))
	return true
}

// pop returns the first packet with the offset bytes before it. The slice has no
// spare capacity, since a Device's GRO would grow it over the packets that follow.
func (b *buffer) pop() []byte {
	start := b.next
	b.next += offset + int(binary.NativeEndian.Uint32(b.data[start:]))
	return b.data[start:b.next:b.next]
}

// refill takes all of from's packets, and gives it b's memory to fill again.
// b must be empty.
func (b *buffer) refill(from *buffer) {
	*b, *from = *from, buffer{data: b.data[:0]}
}
