package ipoib

import (
	"time"

	"ipoibd/cm"
	"ipoibd/internal/mad"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// receive takes one batch from the adapter, and reports whether it held packets.
func (e *engine) receive(ready uint, now time.Time) bool {
	batch := e.endpoint.Poll(ready, now)
	for n := range batch.Packets {
		e.deliver(&batch.Packets[n], now)
	}
	e.tun.Flush()
	for _, m := range batch.MADs {
		e.observeMAD(received, m.Data, m.Source.GID, m.Source.LID)
		if mad.Class(m.Data) == mad.ClassCM {
			e.deliverCM(m.Data, m.Source, cm.QP1, now)
		} else {
			e.subnet.Handle(m, now)
		}
	}
	for _, event := range batch.Events {
		e.handleEvent(event, now)
	}
	if len(batch.Packets) == 0 {
		return false
	}
	e.lastPacket = now
	return true
}

func (e *engine) deliver(p *verbs.Packet, now time.Time) {
	if e.monitors.wantData {
		e.observeReceived(p)
	}
	kind, payload, ok := wire.ParseHeader(p.Data)
	switch {
	case !e.link.up:
		e.stats.Drop(stats.DropLinkDown)
		return
	case !ok:
	case kind == wire.TypeIPv4, kind == wire.TypeIPv6:
		ok = e.deliverIP(p, kind, payload, now)
	case kind == wire.TypeARP:
		ok = e.deliverARP(p, payload, now)
	case kind == wire.TypeNote:
		ok = e.deliverNote(p, payload, now)
	default:
		e.stats.Drop(stats.DropUnknownType)
	}
	if !ok {
		e.stats.Drop(stats.DropMalformed)
	}
}

// deliverCM is deaf while the link is down or closing. A refusal would make the
// peer settle on UD, and pin its path MTU.
func (e *engine) deliverCM(data []byte, from verbs.Source, via cm.Carrier, now time.Time) {
	if e.link.up && e.closing.phase == running {
		e.connections.HandleMAD(data, from, via, now)
	} else {
		e.stats.Drop(stats.DropLinkDown)
	}
}

func (e *engine) deliverIP(p *verbs.Packet, kind wire.EtherType, payload []byte, now time.Time) bool {
	ip, ok := packet.Trim(payload)
	if !ok || (packet.Packet{Data: ip}).Is4() != (kind == wire.TypeIPv4) {
		return false
	}
	if wire.IsND(ip) {
		m, ok := wire.ParseND(ip)
		if !ok || m.HasLink() && m.Type != wire.Redirect && !e.hear(m.Link, p.Source, now) {
			return false
		}
		e.neighbours.HandleND(m, now)
		e.replaceLinkLocal()
		if m.Type == wire.NeighbourSolicitation || m.Type == wire.NeighbourAdvertisement {
			return true
		}
		ip = wire.StripLinkOptions(ip)
	}
	if p.Connected {
		e.stats.Add(stats.RxRCPackets, 1)
	} else {
		e.stats.Add(stats.RxUDPackets, 1)
	}
	e.stats.Add(stats.RxBytes, len(ip))
	e.tun.Write(ip)
	return true
}

func (e *engine) deliverARP(p *verbs.Packet, payload []byte, now time.Time) bool {
	m, ok := wire.ParseARP(payload)
	if !ok || !e.hear(m.Sender, p.Source, now) {
		return false
	}
	e.neighbours.HandleARP(m, now)
	return true
}

func (e *engine) deliverNote(p *verbs.Packet, payload []byte, now time.Time) bool {
	note, ok := wire.ParseNote(payload)
	if !ok || p.Connected || p.Source.QPN != note.Sender.QPN || !e.hear(note.Sender, p.Source, now) {
		return false
	}
	switch note.Kind {
	case wire.NoteHello:
		e.peers.Greeted(note.Sender.ID, now)
		if e.isSibling(note.Sender) {
			e.peers.SendControl(note.Sender, e.note(wire.NoteWelcome, nil), now)
		}
	case wire.NoteWelcome:
	case wire.NoteMarker, wire.NoteEcho:
		e.peers.HandleFence(note, now)
	case wire.NoteMAD:
		e.observeMAD(received, note.Body, note.Sender.GID, p.Source.LID)
		e.deliverCM(note.Body, p.Source, cm.Datagram, now)
	default:
		e.stats.Drop(stats.DropUnknownType)
	}
	return true
}

// helloPause spaces out our answers to stations with a larger MTU.
const helloPause = 200 * time.Millisecond

// hear takes note of a station's word about itself, and reports false if it came
// from another port.
func (e *engine) hear(station wire.Station, from verbs.Source, now time.Time) bool {
	if from.GID != (wire.GID{}) && from.GID != station.GID {
		return false
	}
	e.peers.Heard(station, from, now)
	e.meetSibling(station, now)
	switch {
	case !station.IsIpoibd():
	case e.datagrams.NoteMTU(station.GID, station.MTU):
		e.sayHello(now) // any other small port will answer
	case station.MTU > e.link.self.MTU:
		// Until it hears of us, its group packets may be too large to get here.
		e.link.helloAt = e.link.lastHello.Add(helloPause)
	}
	return true
}

func (e *engine) sayHello(now time.Time) {
	e.link.lastHello, e.link.helloAt = now, time.Time{}
	e.datagrams.MulticastControl(wire.Broadcast, e.note(wire.NoteHello, nil), now)
}

func (e *engine) handleEvent(event verbs.Event, now time.Time) {
	switch event.Kind {
	case verbs.EventPortChanged, verbs.EventReregister:
		e.log.Debug("port event", "reregister", event.Kind == verbs.EventReregister)
		e.die(e.checkPort(now))
	case verbs.EventFatal:
		e.die(event.Err)
	default:
		e.connections.HandleEvent(event, now)
	}
}
