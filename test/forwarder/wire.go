package main

import (
	"hash/crc32"
	"math/bits"
	"net/netip"
)

const (
	bthLen = 12
	udLen  = 24 // BTH, DETH and the IPoIB header
	crcLen = 4

	opFirst  = 0x00
	opMiddle = 0x01
	opLast   = 0x02
	opOnly   = 0x04
	opUD     = 0x64

	protoTCP = 6
	protoUDP = 17

	tcpFIN = 0x01
	tcpPSH = 0x08
	tcpACK = 0x10
)

// icrc computes the RoCEv2 invariant CRC for one direction.
type icrc struct {
	prefix [8 + 20 + 8]byte // dummy LRH, masked IPv4 and UDP headers
	size   int              // datagram size that state was computed for
	state  uint32
}

func newICRC(src, dst netip.AddrPort) icrc {
	var c icrc
	copy(c.prefix[:], "\xff\xff\xff\xff\xff\xff\xff\xff\x45\xff\x00\x00\x00\x00\x40\x00\xff\x11\xff\xff")
	copy(c.prefix[20:], src.Addr().AsSlice())
	copy(c.prefix[24:], dst.Addr().AsSlice())
	be.PutUint16(c.prefix[28:], src.Port())
	be.PutUint16(c.prefix[30:], dst.Port())
	be.PutUint16(c.prefix[34:], 0xffff)
	return c
}

// of returns the CRC of datagram d, whose last four bytes are the CRC's place.
func (c *icrc) of(d []byte) uint32 {
	if c.size != len(d) {
		be.PutUint16(c.prefix[10:], uint16(len(d)+28))
		be.PutUint16(c.prefix[32:], uint16(len(d)+8))
		c.size, c.state = len(d), crc32.ChecksumIEEE(c.prefix[:])
	}
	saved := d[4]
	d[4] = 0xff // the BTH's variant byte
	crc := crcUpdate(c.state, d[:len(d)-crcLen])
	d[4] = saved
	return crc
}

func crcUpdate(crc uint32, b []byte) uint32 {
	if simd && len(b) >= 128 {
		n := len(b) &^ 15
		crc, b = ^crcAVX2(^crc, b[:n]), b[n:]
	}
	return crc32.Update(crc, crc32.IEEETable, b)
}

// sum returns the ones'-complement sum of b and of the host-order value extra.
func sum(b []byte, extra uint32) uint16 {
	var s, c uint64
	if simd && len(b) >= 128 {
		n := len(b) &^ 63
		s, b = sumAVX2(b[:n]), b[n:]
	}
	for ; len(b) >= 32; b = b[32:] {
		s, c = bits.Add64(s, le.Uint64(b), 0)
		s, c = bits.Add64(s, le.Uint64(b[8:]), c)
		s, c = bits.Add64(s, le.Uint64(b[16:]), c)
		s, c = bits.Add64(s, le.Uint64(b[24:]), c)
		s += c
	}
	s = s>>32 + s&0xffffffff
	for ; len(b) >= 4; b = b[4:] {
		s += uint64(le.Uint32(b))
	}
	for i, v := range b {
		s += uint64(v) << (8 * i)
	}
	s += uint64(bits.ReverseBytes32(extra))
	for s > 0xffff {
		s = s>>16 + s&0xffff
	}
	return bits.ReverseBytes16(uint16(s))
}

// pseudoSum sums the pseudo-header of IPv4 packet p for l4 transport bytes.
func pseudoSum(p []byte, l4 int) uint16 {
	return sum(p[12:20], uint32(p[9])+uint32(l4))
}

// setIPLen stores the total length in IPv4 header h and renews its checksum.
func setIPLen(h []byte, n int) {
	be.PutUint16(h[2:], uint16(n))
	be.PutUint16(h[10:], 0)
	be.PutUint16(h[10:], ^sum(h, 0))
}
