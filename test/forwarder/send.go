package main

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxMsgs  = 64 // messages per sendmmsg
	maxReads = 64 // TUN reads per step
)

// sender carries packets from the TUN to the socket. It lays datagrams end to
// end in out; a run of equal sizes becomes one UDP_SEGMENT message (a train).
type sender struct {
	tun, sock int
	rc        bool
	pathMTU   int
	crc       icrc
	psn       uint32
	to        unix.RawSockaddrInet4
	in, out   []byte
	used      int
	trains    []train
	msgs      [maxMsgs]mmsghdr
	iovs      [maxMsgs]unix.Iovec
	cmsgs     [maxMsgs]cmsg
}

type train struct{ start, bytes, segment, count int }

func newSender(tun, sock int, src, dst netip.AddrPort, rc bool, pathMTU int) *sender {
	s := &sender{tun: tun, sock: sock, rc: rc, pathMTU: pathMTU, crc: newICRC(src, dst),
		in: make([]byte, vnetLen+1<<16), out: make([]byte, (batch+2)<<16)}
	s.to = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: dst.Addr().As4(),
		Port: ne.Uint16(be.AppendUint16(nil, dst.Port()))}
	for i := range s.msgs {
		m, c := &s.msgs[i], &s.cmsgs[i]
		m.Name, m.Namelen = (*byte)(unsafe.Pointer(&s.to)), unix.SizeofSockaddrInet4
		m.Iov, m.Iovlen = &s.iovs[i], 1
		m.Control = (*byte)(unsafe.Pointer(c))
		c.Level, c.Type = unix.IPPROTO_UDP, unix.UDP_SEGMENT
		c.SetLen(unix.CmsgLen(2))
	}
	return s
}

// step forwards one batch.
func (s *sender) step() {
	for i := 0; i < maxReads && s.used < batch*(60<<10); i++ {
		n := call(unix.SYS_READ, s.tun, unsafe.Pointer(&s.in[0]), len(s.in))
		if n <= vnetLen {
			break
		}
		s.packet(s.in[:vnetLen], s.in[vnetLen:n])
	}
	s.flush()
}

func (s *sender) packet(vnet, p []byte) {
	start, offset := int(ne.Uint16(vnet[6:])), int(ne.Uint16(vnet[8:]))
	if vnet[1] == unix.VIRTIO_NET_HDR_GSO_TCPV4 {
		s.segment(p, start, int(ne.Uint16(vnet[4:])))
		return
	}
	if vnet[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
		c := ^sum(p[start:], 0)
		if c == 0 {
			c = 0xffff // zero means "none" in UDP
		}
		be.PutUint16(p[start+offset:], c)
	}
	if !s.rc {
		d := s.next(udLen + len(p) + crcLen)
		copy(d[udLen:], p)
		s.seal(d, opUD)
		return
	}
	for first := true; len(p) > 0; first = false {
		d := s.next(bthLen + min(len(p), s.pathMTU) + crcLen)
		p = p[copy(d[bthLen:len(d)-crcLen], p):]
		switch {
		case first && len(p) == 0:
			s.seal(d, opOnly)
		case first:
			s.seal(d, opFirst)
		case len(p) == 0:
			s.seal(d, opLast)
		default:
			s.seal(d, opMiddle)
		}
	}
}

// segment cuts a TCP super-packet into complete IP packets.
func (s *sender) segment(p []byte, ipLen, mss int) {
	hdr := p[:ipLen+int(p[ipLen+12]>>4)*4]
	id, seq := be.Uint16(p[4:]), be.Uint32(p[ipLen+4:])
	for rest := p[len(hdr):]; len(rest) > 0; id, seq = id+1, seq+uint32(mss) {
		d := s.next(udLen + len(hdr) + min(len(rest), mss) + crcLen)
		ip := d[udLen : len(d)-crcLen]
		copy(ip, hdr)
		rest = rest[copy(ip[len(hdr):], rest):]
		be.PutUint16(ip[4:], id)
		setIPLen(ip[:ipLen], len(ip))
		tcp := ip[ipLen:]
		be.PutUint32(tcp[4:], seq)
		if len(rest) > 0 {
			tcp[13] &^= tcpFIN | tcpPSH
		}
		be.PutUint16(tcp[16:], pseudoSum(ip, len(tcp)))
		be.PutUint16(tcp[16:], ^sum(tcp, 0))
		s.seal(d, opUD)
	}
}

// next queues a datagram of n bytes and returns it to be filled.
func (s *sender) next(n int) []byte {
	if len(s.trains) == maxMsgs || s.used+n > len(s.out) {
		s.flush()
	}
	if k := len(s.trains) - 1; k >= 0 && s.trains[k].takes(n) {
		s.trains[k].bytes += n
		s.trains[k].count++
	} else {
		s.trains = append(s.trains, train{s.used, n, n, 1})
	}
	s.used += n
	return s.out[s.used-n : s.used]
}

// takes reports whether n more bytes can follow; only the last may be short.
func (t *train) takes(n int) bool {
	return n <= t.segment && t.bytes == t.count*t.segment &&
		t.count < maxSegments && t.bytes+n <= maxUDP
}

// seal writes the transport header and the CRC around the payload in d.
func (s *sender) seal(d []byte, op byte) {
	be.PutUint64(d, uint64(op)<<56|0xffff<<32|0x48) // opcode, P_Key, destination QP
	be.PutUint32(d[8:], s.psn&0xffffff)
	s.psn++
	if op == opUD {
		be.PutUint64(d[12:], 0x0b1b<<32|0x48) // Q_Key, source QP
		be.PutUint32(d[20:], unix.ETH_P_IP<<16)
	}
	le.PutUint32(d[len(d)-crcLen:], s.crc.of(d))
}

func (s *sender) flush() {
	for i, t := range s.trains {
		s.iovs[i] = iovec(s.out[t.start : t.start+t.bytes])
		s.msgs[i].SetControllen(0)
		if t.count > 1 {
			ne.PutUint16(s.cmsgs[i].data[:], uint16(t.segment))
			s.msgs[i].SetControllen(unix.CmsgSpace(2))
		}
	}
	for i := 0; i < len(s.trains); {
		// A message that the kernel refuses is dropped.
		i += max(1, call(unix.SYS_SENDMMSG, s.sock, unsafe.Pointer(&s.msgs[i]), len(s.trains)-i))
	}
	s.trains, s.used = s.trains[:0], 0
}
