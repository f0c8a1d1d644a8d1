package main

import (
	"bytes"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxPieces = 128 // pieces of one TUN write
	ipLen     = 20  // only packets without IP options take the fast path
)

// receiver carries datagrams from the socket to the TUN. It copies no payload:
// the TUN write gathers the pieces from the receive buffers.
type receiver struct {
	tun, sock int
	rc        bool
	crc       icrc
	msgs      []mmsghdr
	iovs      []unix.Iovec
	cmsgs     []cmsg
	ring      [][]byte // receive buffers, used in turn
	turn      int

	// The packet being put together.
	vnet   [vnetLen]byte
	pieces []unix.Iovec // pieces[0] is vnet
	head   []byte       // the first piece; nil if there is no packet
	size   int
	hdrLen int    // IP and transport headers; 0 if the kernel is to check the packet
	mss    int    // ud: payload bytes of the first packet
	psn    uint32 // rc: next PSN expected
	sum    uint16 // rc: transport checksum so far
	born   int    // rc: turn at the first piece
}

func newReceiver(tun, sock int, src, dst netip.AddrPort, rc bool) *receiver {
	r := &receiver{tun: tun, sock: sock, rc: rc, crc: newICRC(src, dst),
		msgs: make([]mmsghdr, batch), iovs: make([]unix.Iovec, batch), cmsgs: make([]cmsg, batch),
		ring: make([][]byte, 256)}
	for i := range r.ring {
		r.ring[i] = make([]byte, 1<<16)
	}
	for i := range r.msgs {
		r.msgs[i].Iov, r.msgs[i].Iovlen = &r.iovs[i], 1
		r.msgs[i].Control = (*byte)(unsafe.Pointer(&r.cmsgs[i]))
	}
	r.pieces = append(r.pieces, iovec(r.vnet[:]))
	return r
}

// step forwards one batch and reports whether there was any.
func (r *receiver) step() bool {
	if r.head != nil && r.turn+len(r.msgs)-r.born > len(r.ring) {
		r.reset() // its buffers are about to be overwritten
	}
	if r.head == nil {
		r.turn = 0 // stay in the warm buffers
	}
	for i := range r.msgs {
		r.iovs[i] = iovec(r.ring[(r.turn+i)%len(r.ring)])
		r.msgs[i].SetControllen(int(unsafe.Sizeof(cmsg{})))
	}
	n := call(unix.SYS_RECVMMSG, r.sock, unsafe.Pointer(&r.msgs[0]), len(r.msgs))
	for i := range n {
		b := r.ring[r.turn%len(r.ring)][:r.msgs[i].n]
		segment := len(b)
		if r.msgs[i].Controllen != 0 {
			segment = int(ne.Uint32(r.cmsgs[i].data[:]))
		}
		for len(b) > 0 {
			k := min(segment, len(b))
			r.datagram(b[:k])
			b = b[k:]
		}
		r.turn++
	}
	if !r.rc {
		r.write()
	}
	return n > 0
}

func (r *receiver) datagram(d []byte) {
	end := len(d) - crcLen
	switch {
	case end <= bthLen || r.crc.of(d) != le.Uint32(d[end:]):
	case r.rc:
		r.reassemble(d[0], be.Uint32(d[8:]), d[bthLen:end])
	case end > udLen:
		r.coalesce(d[udLen:end])
	}
}

// headerLen returns the length of p's IP and transport headers, or 0 unless p
// starts a plain, unfragmented TCP or UDP packet over IPv4.
func headerLen(p []byte) int {
	switch {
	case len(p) < ipLen+20 || p[0] != 0x45 || be.Uint16(p[6:])&0x3fff != 0:
	case p[9] == protoUDP:
		return ipLen + 8
	case p[9] == protoTCP:
		if n := ipLen + int(p[ipLen+12]>>4)*4; n >= ipLen+20 && n <= len(p) {
			return n
		}
	}
	return 0
}

func (r *receiver) reassemble(op byte, psn uint32, p []byte) {
	if op == opFirst || op == opOnly {
		r.reset()
		r.head, r.hdrLen, r.born, r.sum = p, headerLen(p), r.turn, 0
	} else if r.head == nil || psn != r.psn || len(r.pieces) > maxPieces {
		r.reset()
		return
	}
	if r.hdrLen > 0 {
		r.sum = sum(p, uint32(r.sum)) // a valid IP header adds nothing
	}
	r.psn = (psn + 1) & 0xffffff
	r.add(p)
	if op == opLast || op == opOnly {
		if r.hdrLen > 0 && sum(nil, uint32(r.sum)+uint32(pseudoSum(r.head, r.size-ipLen))) != 0xffff {
			r.hdrLen = 0
		}
		r.write()
	}
}

func (r *receiver) coalesce(p []byte) {
	h := headerLen(p)
	if h > 0 && (int(be.Uint16(p[2:])) != len(p) || sum(p[:ipLen], 0) != 0xffff ||
		sum(p[ipLen:], uint32(pseudoSum(p, len(p)-ipLen))) != 0xffff) {
		h = 0
	}
	if r.follows(p, h) {
		r.add(p[h:])
		if p[9] == protoTCP {
			r.head[ipLen+13] |= p[ipLen+13]
		}
	} else {
		r.write()
		r.head, r.hdrLen, r.mss = p, h, len(p)-h
		r.add(p)
	}
	if h == 0 || len(p)-h < r.mss {
		r.write()
	}
}

// follows reports whether p, with h bytes of headers, continues the packet.
func (r *receiver) follows(p []byte, h int) bool {
	q, n := r.head, len(p)-h
	if q == nil || h != r.hdrLen || n == 0 || n > r.mss || r.size+n > 0xffff || len(r.pieces) > maxSegments ||
		p[1] != q[1] || be.Uint32(p[6:]) != be.Uint32(q[6:]) || !bytes.Equal(p[12:24], q[12:24]) {
		return false
	}
	if p[9] == protoUDP {
		return true
	}
	t, u := p[ipLen:h], q[ipLen:h]
	return u[13] == tcpACK && t[13]&^tcpPSH == tcpACK &&
		be.Uint32(t[4:]) == be.Uint32(u[4:])+uint32(r.size-h) &&
		be.Uint32(t[8:]) == be.Uint32(u[8:]) && bytes.Equal(t[20:], u[20:])
}

func (r *receiver) add(p []byte) {
	r.pieces = append(r.pieces, iovec(p))
	r.size += len(p)
}

func (r *receiver) reset() {
	r.pieces, r.head, r.size = r.pieces[:1], nil, 0
}

// write hands the packet to the kernel. One whose checksums were verified goes
// as NEEDS_CSUM, which the kernel does not verify again.
func (r *receiver) write() {
	p := r.head
	if p == nil {
		return
	}
	r.vnet = [vnetLen]byte{}
	if r.hdrLen > 0 {
		gso, offset := byte(unix.VIRTIO_NET_HDR_GSO_TCPV4), 16
		if p[9] == protoUDP {
			gso, offset = unix.VIRTIO_NET_HDR_GSO_UDP_L4, 6
		}
		r.vnet[0] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
		ne.PutUint16(r.vnet[2:], uint16(r.hdrLen))
		ne.PutUint16(r.vnet[6:], ipLen)
		ne.PutUint16(r.vnet[8:], uint16(offset))
		be.PutUint16(p[ipLen+offset:], pseudoSum(p, r.size-ipLen))
		if !r.rc && len(r.pieces) > 2 {
			r.vnet[1] = gso
			ne.PutUint16(r.vnet[4:], uint16(r.mss))
			setIPLen(p[:ipLen], r.size)
			if p[9] == protoUDP {
				be.PutUint16(p[ipLen+4:], uint16(r.size-ipLen))
			}
		}
	}
	call(unix.SYS_WRITEV, r.tun, unsafe.Pointer(&r.pieces[0]), len(r.pieces))
	r.reset()
}
