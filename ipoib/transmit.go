package ipoib

import (
	"fmt"
	"net/netip"
	"time"

	host "ipoibd/internal/host/netdev"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// One turn reads no more than this from the TUN, so that the other direction
// gets its turn and the adapter sends what is still in the cache.
const (
	batchPackets = 64
	batchBytes   = 256 << 10
)

// hopLifetime bounds how long we miss an ICMP redirect, which the kernel follows
// without announcing it.
const hopLifetime = 30 * time.Second

// transmit takes one batch from the TUN through next hop, neighbour and peer to
// the adapter.
func (e *engine) transmit(now time.Time) {
	if e.closing.phase != running {
		return
	}
	if now.After(e.host.hopsExpireAt) {
		e.host.hopsExpireAt = now.Add(hopLifetime)
		e.kernel.Expire()
	}
	for packets, bytes := 0, 0; packets < batchPackets && bytes < batchBytes; packets++ {
		if !e.peers.PausedUntil(now).IsZero() {
			break
		}
		p, err := e.tun.Read(e.endpoint.Buffer())
		if err != nil {
			e.die(fmt.Errorf("%s: %w", e.name, err))
			return
		}
		if p.Data == nil {
			e.noteTUNEmpty(now)
			break
		}
		bytes += len(p.Data)
		e.lastPacket = now
		e.route(p, now)
	}
	if e.host.groupsInDoubt {
		e.followHost(host.ChangedGroups, now)
	}
}

func (e *engine) route(p packet.Packet, now time.Time) {
	if !p.Valid() {
		e.stats.Drop(stats.DropBadHostPacket)
		return
	}
	if !e.link.up {
		e.stats.Drop(stats.DropLinkDown)
		return
	}
	dst := p.Dst()
	if dst.IsMulticast() {
		// Older kernels announce no change of membership, but they report it.
		e.host.groupsInDoubt = e.host.groupsInDoubt || isMembershipReport(p)
		e.datagrams.Multicast(dst, p, now)
		return
	}
	switch hop, kind := e.kernel.NextHop(p.Src(), dst); kind {
	case host.Unicast:
		e.neighbours.Send(hop, p, now)
	case host.Broadcast:
		e.datagrams.Multicast(wire.Broadcast, p, now)
	case host.NoHop:
		e.stats.Drop(stats.DropNoRoute)
	}
}

func isMembershipReport(p packet.Packet) bool {
	const mldReport, mldDone, mld2Report = 131, 132, 143
	protocol, payload := p.Transport()
	if protocol == packet.ProtoICMPv6 && len(payload) > 0 {
		return payload[0] == mldReport || payload[0] == mldDone || payload[0] == mld2Report
	}
	return protocol == packet.ProtoIGMP
}

func (e *engine) tooBig(p packet.Packet, mtu int) {
	if !p.Is4() {
		mtu = max(mtu, packet.MinIPv6MTU)
	}
	e.tellHost(packet.AppendTooBig(e.scratch[:0], p, mtu))
}

// tellHost hands the kernel an ICMP error that was built in the scratch buffer.
func (e *engine) tellHost(icmp []byte, allowed bool) {
	if allowed {
		e.scratch = icmp
		e.tun.Write(icmp)
		e.tun.Flush()
	}
}

// suspect has the addresses of a peer that stopped answering checked again.
func (e *engine) suspect(id wire.ID, now time.Time) { e.neighbours.DoubtStation(id, now) }

func (e *engine) note(kind wire.NoteKind, body []byte) []byte {
	note := wire.Note{Kind: kind, Sender: e.link.self, Body: body}
	e.scratch = note.AppendMessage(e.scratch[:0])
	return e.scratch
}

// sendMADNote is the carrier of connection messages where QP1 is the kernel's.
func (e *engine) sendMADNote(path verbs.Path, qpn wire.QPN, mad []byte) error {
	e.observeMAD(sent, mad, path.DGID, path.DLID)
	return e.datagrams.SendOnce(path, qpn, e.note(wire.NoteMAD, mad))
}

// neighbourLink carries the neighbour table's output.
type neighbourLink struct{ *engine }

func (l neighbourLink) Multicast(group netip.Addr, message []byte, now time.Time) {
	l.datagrams.MulticastControl(group, message, now)
}

func (l neighbourLink) Unicast(to wire.Station, message []byte, now time.Time) {
	l.peers.SendControl(to, message, now)
}

func (l neighbourLink) Forward(to wire.Station, p packet.Packet, now time.Time) {
	l.peers.Send(to, p, now)
}

// Unreachable speaks for the destination: from one of the host's own addresses,
// the kernel would drop the error as martian.
func (l neighbourLink) Unreachable(p packet.Packet) {
	l.tellHost(packet.AppendUnreachable(l.scratch[:0], p, p.Dst()))
}
