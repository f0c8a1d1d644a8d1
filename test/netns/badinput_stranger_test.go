package netns

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Everything here is laid out from the specifications, and shares no code with
// the daemon.

var bigEndian = binary.BigEndian

const (
	rocePort = 4791

	opSendFirst, opSendMiddle, opSendOnly = 0x00, 0x01, 0x04
	opRDMAWrite, opAcknowledge            = 0x0a, 0x11
	opDatagram, opCongestion              = 0x64, 0x81

	linkQKey, managementQKey = 0x0b1b, 0x80010000

	cmREQ, cmREJ, cmREP, cmRTU = 0x10, 0x12, 0x13, 0x14
	madHeaderSize              = 24
	// deth is where a datagram's payload starts, and aeth an acknowledgement's syndrome.
	deth, aeth = 20, 12

	strangerQPN, strangerConnQPN, strangerCommID = 0x48, 0x49, 0x1234
)

// stranger plays another maker's adapter, on a host that runs no daemon.
type stranger struct {
	*host
	target *host
	daemon *daemon
	qpn    uint32 // the daemon's
	raw    int
	// replies gets what the daemon sends back, and inbox what it hands to its host.
	replies, inbox *net.UDPConn
}

// meetStranger makes twoHosts, with a daemon on a and the stranger on b.
func meetStranger(t *testing.T, u underlay, options ...any) *stranger {
	t.Helper()
	a, b := twoHosts(t, u)
	s := &stranger{host: b, target: a, replies: b.listenUDP(netip.AddrPortFrom(b.underlay, rocePort))}
	s.daemon = a.up(options...)
	s.qpn, s.inbox = a.status().QPN, a.listenUDP(freshPort(a.ip4))
	b.ping(a.underlay)
	family := unix.AF_INET
	if u.ipv6 {
		family = unix.AF_INET6
	}
	must(t, b.inside(func() (err error) {
		s.raw, err = unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		return err
	}))
	t.Cleanup(func() { unix.Close(s.raw) })
	return s
}

// crafted is a RoCEv2 packet. Its UDP checksum is always zero, as from hardware.
type crafted struct {
	source     netip.Addr
	sourcePort uint16
	id         uint16 // IPv4's; the kernel would replace 0
	class      byte   // DSCP and ECN

	opcode     byte
	flags      byte // solicited, MigReq and the version
	pkey       uint16
	congestion byte // FECN and BECN
	qpn, psn   uint32
	rest       []byte // all between the BTH and the padding

	// damage changes the finished UDP payload.
	damage func([]byte) []byte
}

func (s *stranger) craft(opcode byte, qpn uint32, rest []byte) crafted {
	return crafted{source: s.underlay, sourcePort: rocePort, id: 1, opcode: opcode, pkey: 0xffff, qpn: qpn, rest: rest}
}

// datagram is a UD message for the daemon's interface.
func (s *stranger) datagram(message []byte) crafted {
	return s.craft(opDatagram, s.qpn, slices.Concat(be32(linkQKey), be32(strangerQPN), message))
}

// management is a datagram for the daemon's queue pair 1.
func (s *stranger) management(mad []byte) crafted {
	return s.craft(opDatagram, 1, slices.Concat(be32(managementQKey), be32(1), mad))
}

// letter is an IPoIB message that brings text to the inbox.
func (s *stranger) letter(text string) []byte {
	to := s.inbox.LocalAddr().(*net.UDPAddr).AddrPort()
	return slices.Concat([]byte{0x08, 0x00, 0, 0}, udpPacket(netip.AddrPortFrom(s.ip4, 1), to, 0, 1, []byte(text)))
}

// arpRequest is an IPoIB message that asks for the daemon's address.
func (s *stranger) arpRequest(from netip.Addr) []byte {
	return slices.Concat([]byte{0x08, 0x06, 0, 0, 0, 32, 0x08, 0, 20, 4, 0, 1},
		be32(strangerQPN), gidOf(s.underlay), from.AsSlice(), make([]byte, 20), s.target.ip4.AsSlice())
}

func be16(n int) []byte    { return bigEndian.AppendUint16(nil, uint16(n)) }
func be32(n uint32) []byte { return bigEndian.AppendUint32(nil, n) }

// gidOf is the GID of the port with an underlay address.
func gidOf(ip netip.Addr) []byte {
	gid := ip.As16()
	return gid[:]
}

// udpPacket has no UDP checksum, and on IPv4 may not be fragmented.
func udpPacket(from, to netip.AddrPort, class byte, id uint16, payload []byte) []byte {
	const hops, dontFragment, flowLabel = 61, 0x4000, 0xabcde
	udp := slices.Concat(be16(int(from.Port())), be16(int(to.Port())), be16(8+len(payload)), be16(0), payload)
	addresses := slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice())
	if from.Addr().Is6() {
		return slices.Concat(be32(6<<28|uint32(class)<<20|flowLabel), be16(len(udp)), []byte{unix.IPPROTO_UDP, hops}, addresses, udp)
	}
	header := slices.Concat([]byte{0x45, class}, be16(20+len(udp)), be16(int(id)), be16(dontFragment), []byte{hops, unix.IPPROTO_UDP, 0, 0}, addresses)
	sum := 0
	for word := range slices.Chunk(header, 2) {
		sum += int(bigEndian.Uint16(word))
	}
	copy(header[10:], be16(^(sum % 0xffff)))
	return append(header, udp...)
}

// invariantCRC is that of a whole IP packet, whose last four bytes are its place.
func invariantCRC(packet []byte) uint32 {
	masked := bytes.Clone(packet[:len(packet)-4])
	variant, udp := []int{1, 8, 10, 11}, 20
	if packet[0]>>4 == 6 {
		masked[0] |= 0x0f
		variant, udp = []int{1, 2, 3, 7}, 40
	}
	for _, i := range append(variant, udp+6, udp+7, udp+8+4) {
		masked[i] = 0xff
	}
	return crc32.ChecksumIEEE(slices.Concat(bytes.Repeat([]byte{0xff}, 8), masked))
}

func (s *stranger) send(c crafted) {
	s.t.Helper()
	const ackRequest = 1 << 31
	to := netip.AddrPortFrom(s.target.underlay, rocePort)
	wrap := func(payload []byte) []byte {
		return udpPacket(netip.AddrPortFrom(c.source, c.sourcePort), to, c.class, c.id, payload)
	}
	pad, sequence := -len(c.rest)&3, c.psn&0xffffff
	if c.opcode < opAcknowledge {
		sequence |= ackRequest
	}
	payload := slices.Concat([]byte{c.opcode, c.flags | byte(pad<<4)}, be16(int(c.pkey)),
		be32(uint32(c.congestion)<<24|c.qpn), be32(sequence), c.rest, make([]byte, pad+4))
	binary.LittleEndian.PutUint32(payload[len(payload)-4:], invariantCRC(wrap(payload)))
	if c.damage != nil {
		payload = c.damage(payload)
	}
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16()}
	if to.Addr().Is4() {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4()}
	}
	must(s.t, unix.Sendto(s.raw, wrap(payload), 0, address))
}

// delivers checks that the next thing to reach the daemon's host is text.
func (s *stranger) delivers(text string) {
	s.t.Helper()
	must(s.t, s.inbox.SetReadDeadline(time.Now().Add(patience)))
	got := make([]byte, 1<<16)
	n, err := s.inbox.Read(got)
	if err != nil || string(got[:n]) != text {
		s.t.Fatalf("the host got %q (error: %v), want %q", got[:n], err, text)
	}
}

// catchUp waits until the daemon has dealt with all that was sent, none of which
// may have reached the inbox.
func (s *stranger) catchUp() {
	s.t.Helper()
	s.send(s.datagram(s.letter("nothing else")))
	s.delivers("nothing else")
}

// isCounted sends packets, each of which must add one to the counter and go no further.
func (s *stranger) isCounted(what, counter string, packets ...crafted) {
	s.t.Helper()
	before := s.target.counter(counter)
	for _, p := range packets {
		s.send(p)
	}
	s.catchUp()
	if got := s.target.counter(counter) - before; got != uint64(len(packets)) {
		s.t.Errorf("%s: %s rose by %d, want %d", what, counter, got, len(packets))
	}
}

// awaitReply returns the first UDP payload from the daemon that is wanted.
func (s *stranger) awaitReply(wanted func([]byte) bool) []byte {
	s.t.Helper()
	must(s.t, s.replies.SetReadDeadline(time.Now().Add(patience)))
	for reply := make([]byte, 1<<16); ; {
		n, err := s.replies.Read(reply)
		must(s.t, err)
		if wanted(reply[:n]) {
			return reply[:n]
		}
	}
}

// awaitSyndrome waits for an acknowledgement of one kind.
func (s *stranger) awaitSyndrome(syndrome byte) {
	s.t.Helper()
	s.awaitReply(func(p []byte) bool { return p[0] == opAcknowledge && p[aeth] == syndrome })
}

// cmMessage is a management datagram of the connection manager's.
func cmMessage(attribute int, body []byte) []byte {
	mad := make([]byte, 256)
	copy(mad, []byte{1, 0x07, 2, 0x03}) // base version, class, its version, and the method Send
	copy(mad[16:], be16(attribute))
	copy(mad[madHeaderSize:], body)
	return mad
}

// request is a REQ that says it comes from the port with an underlay address.
func (s *stranger) request(claimed netip.Addr) crafted {
	const timeout, retries, mtu1024 = 20, 7, 3
	req := make([]byte, 148)
	copy(req, be32(strangerCommID))
	bigEndian.PutUint64(req[8:], 1<<60|uint64(s.qpn))
	copy(req[32:], be32(strangerConnQPN<<8))
	copy(req[43:], []byte{timeout << 3, 0, 0, 0, timeout<<3 | retries, 0xff, 0xff, mtu1024<<4 | retries, retries << 4})
	copy(req[52:], slices.Concat(be32(0xffffffff), gidOf(claimed), gidOf(s.target.underlay)))
	copy(req[140:], slices.Concat(be32(strangerQPN), be32(65524)))
	return s.management(cmMessage(cmREQ, req))
}

// awaitAnswer returns the next connection message's attribute and body.
func (s *stranger) awaitAnswer() (attribute int, body []byte) {
	s.t.Helper()
	mad := s.awaitReply(func(p []byte) bool { return p[0] == opDatagram && bigEndian.Uint32(p[4:]) == 1 })[deth:]
	return int(bigEndian.Uint16(mad[16:])), mad[madHeaderSize:]
}

// connect opens a connection, and returns the daemon's queue pair and the PSN it expects.
func (s *stranger) connect() (qpn, psn uint32) {
	s.t.Helper()
	s.send(s.request(s.underlay))
	attribute, rep := s.awaitAnswer()
	must(s.t, expect(attribute == cmREP, "the REQ drew message %#x: %x", attribute, rep))
	s.send(s.management(cmMessage(cmRTU, slices.Concat(be32(strangerCommID), rep[:4]))))
	return bigEndian.Uint32(rep[12:]) >> 8, bigEndian.Uint32(rep[20:]) >> 8
}

// with returns the packet after a change.
func (c crafted) with(change func(*crafted)) crafted {
	c.rest = bytes.Clone(c.rest)
	change(&c)
	return c
}

// at returns the packet with another PSN.
func (c crafted) at(psn uint32) crafted { return c.with(func(c *crafted) { c.psn = psn }) }

// onBothUnderlays runs a test over IPv4 and over IPv6, beside other tests.
func onBothUnderlays(t *testing.T, test func(*testing.T, underlay)) {
	t.Parallel()
	for _, u := range []underlay{jumbo, {mtu: 9000, ipv6: true}} {
		t.Run(u.String(), func(t *testing.T) {
			t.Parallel()
			test(t, u)
		})
	}
}
