package ipoib

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/host"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/when"
)

var be = binary.BigEndian

// simHost is a simulated kernel and its TUN device. It sends numbered IPv4
// packets, and puts together and checks those that arrive.
type simHost struct {
	node     *node
	counters *stats.Set

	down     bool
	mtu      int
	failures int // of State, still to come
	events   []host.Event
	deaf     bool // to packets that the simulation did not make
	outgoing [][]byte

	flows    map[netip.Addr]*flow // by source
	icmp     [][]byte
	rcBefore uint64
}

// flow is what has arrived from one sender.
type flow struct {
	numbers  []int    // of whole packets, in the order of their arrival
	lastOnRC [256]int // for each life of the sender's link
	partial  map[uint16]*reassembly
}

type reassembly struct {
	pieces       map[int][]byte // by offset
	bytes, total int
}

func newSimHost(n *node, counters *stats.Set) *simHost {
	return &simHost{node: n, counters: counters, flows: map[netip.Addr]*flow{}}
}

const (
	ipHeader      = 20
	smallestProbe = ipHeader + 8
	protoTesting  = 253
)

// filler follows a packet's number. It differs at each offset and for each number.
var filler = func() []byte {
	b := make([]byte, 1<<17)
	for n := range b {
		b[n] = byte(n + n>>8)
	}
	return b
}()

// send hands the interface a packet with the world's next number, and returns that.
func (n *node) send(to *node, size int, df bool) int {
	h := n.host
	n.world.packets++
	number := n.world.packets
	p := make([]byte, size)
	p[0], p[1], p[8], p[9] = 0x45, n.life, 64, protoTesting
	be.PutUint16(p[2:], uint16(size))
	if df {
		p[6] = 0x40 // and no ID, as the kernel leaves it
	} else {
		be.PutUint16(p[4:], uint16(n.world.random.Uint32())|1)
	}
	copy(p[12:], n.ip.AsSlice())
	copy(p[16:], to.ip.AsSlice())
	be.PutUint16(p[10:], ^packet.Checksum(p[:ipHeader], 0))
	be.PutUint64(p[ipHeader:], uint64(number))
	copy(p[smallestProbe:], filler[number&0x3ff:])
	h.outgoing = append(h.outgoing, p)
	if n.watchTUN {
		n.wakeAt(time.Now())
	}
	return number
}

// got returns the numbers of the packets that have come from a sender.
func (n *node) got(from *node) []int {
	if f := n.host.flows[from.ip]; f != nil {
		return f.numbers
	}
	return nil
}

func (h *simHost) Read(buf []byte) (packet.Packet, error) {
	if len(h.outgoing) == 0 {
		return packet.Packet{}, nil
	}
	p := buf[:copy(buf, h.outgoing[0])]
	h.outgoing[0], h.outgoing = nil, h.outgoing[1:]
	return packet.Packet{Data: p}, nil
}

func (h *simHost) Write(ip []byte) {
	rc := h.counters.Counts[stats.RxRCPackets]
	onRC := rc != h.rcBefore
	h.rcBefore = rc
	if h.deaf {
		return
	}
	if ip[9] == packet.ProtoICMP {
		h.icmp = append(h.icmp, slices.Clone(ip))
		return
	}
	source := packet.Packet{Data: ip}.Src()
	f := h.flows[source]
	if f == nil {
		f = &flow{partial: map[uint16]*reassembly{}}
		h.flows[source] = f
	}
	payload, whole := f.reassemble(ip)
	if payload == nil {
		return
	}
	t, number := h.node.world.t, int(be.Uint64(payload))
	if body := payload[8:]; !bytes.Equal(body, filler[number&0x3ff:][:len(body)]) {
		t.Errorf("%v got a damaged packet from %v", h.node.ip, source)
	}
	if last := &f.lastOnRC[ip[1]]; onRC && whole {
		if number <= *last {
			t.Errorf("%v got packet %d from %v over RC after %d", h.node.ip, number, source, *last)
		}
		*last = number
	}
	f.numbers = append(f.numbers, number)
}

// reassemble returns a packet's payload once all of it is there.
func (f *flow) reassemble(ip []byte) (payload []byte, cameWhole bool) {
	id, more, offset := be.Uint16(ip[4:]), ip[6]&0x20 != 0, int(be.Uint16(ip[6:])&0x1fff)*8
	if !more && offset == 0 {
		return ip[ipHeader:], true
	}
	r := f.partial[id]
	if r == nil || offset == 0 { // a first fragment ends an older packet with this ID
		r = &reassembly{pieces: map[int][]byte{}}
		f.partial[id] = r
	}
	if r.pieces[offset] == nil {
		r.pieces[offset] = slices.Clone(ip[ipHeader:])
		r.bytes += len(ip) - ipHeader
	}
	if !more {
		r.total = offset + len(ip) - ipHeader
	}
	if r.bytes != r.total {
		return nil, false
	}
	delete(f.partial, id)
	for r.pieces[len(payload)] != nil {
		payload = append(payload, r.pieces[len(payload)]...)
	}
	return payload, false
}

// report queues a change for Poll.
func (h *simHost) report(e host.Event) {
	h.events = append(h.events, e)
	h.node.wakeAt(time.Now())
}

func (h *simHost) Poll(bool, time.Time) []host.Event {
	events := h.events[:min(len(h.events), 64)]
	h.events = h.events[len(events):]
	return events
}

func (h *simHost) SetMTU(mtu int) error {
	h.mtu = mtu
	h.report(host.Event{Kind: host.StateChanged})
	return nil
}

func (h *simHost) AddAddress(p netip.Prefix) error {
	if p.Addr().Is6() {
		return host.ErrNoIPv6
	}
	h.report(host.Event{Kind: host.AddressAdded, Address: host.Address{Prefix: p}})
	return nil
}

func (h *simHost) NextHop(f host.Flow, _ time.Time) host.Hop {
	return host.Hop{Kind: host.Unicast, Addr: f.Dst}
}

func (h *simHost) State() (host.State, error) {
	if h.failures > 0 {
		h.failures--
		return host.State{}, errors.New("no buffer space available")
	}
	return host.State{Up: !h.down, MTU: h.mtu}, nil
}

func (h *simHost) Deadline() time.Time              { return when.If(len(h.events) > 0) }
func (h *simHost) Synced() bool                     { return len(h.events) == 0 }
func (h *simHost) Prepare(mtu int) error            { return h.SetMTU(mtu) }
func (h *simHost) Fd() int                          { return -1 }
func (h *simHost) RemoveAddress(netip.Prefix) error { return nil }
func (h *simHost) SetCarrier(bool) error            { return nil }
func (h *simHost) Redirected(netip.Addr, time.Time) {}
func (h *simHost) Reported(time.Time)               {}
func (h *simHost) Flush()                           {}
func (h *simHost) Close() error                     { return nil }
