package peer

import (
	"encoding/binary"
	"time"

	"ipoibd/internal/stats"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

const (
	// fenceTime bounds the hold. After it, order at the seam is best effort.
	fenceTime   = 500 * time.Millisecond
	firstResend = 10 * time.Millisecond
	markerLen   = 8
)

// fence keeps the first RC message from overtaking the last datagram. A UD
// completion says only that a datagram has left, which is all that we can learn
// of another stack. An ipoibd echoes a marker that follows the datagrams.
type fence struct {
	marker   uint64
	echoed   bool
	resendAt time.Time
	resends  int
}

func (p *peer) startFence(now time.Time) {
	p.enter(fencingUD, now.Add(fenceTime))
	if p.station.IsIpoibd() {
		p.table.markers++
		p.fence = fence{marker: p.table.markers, resendAt: now}
	}
}

func (p *peer) fencePassed(now time.Time) bool {
	f := &p.fence
	switch lane := p.route.Lane(); {
	case f.echoed, lane == nil, !p.station.IsIpoibd() && lane.Sender.Pending() == 0:
		return true
	case when.Due(p.deadline, now):
		p.table.Stats.Add(stats.FenceTimeouts, 1)
		return true
	case when.Due(f.resendAt, now):
		f.resendAt = now.Add(firstResend << f.resends)
		f.resends++
		p.table.sendNote(p.station, wire.NoteMarker, binary.BigEndian.AppendUint64(nil, f.marker), now)
	}
	return false
}

// HandleFence takes a marker or an echo. All that came before a marker has been
// handed to the host, or will be before anything that comes after it.
func (t *Table) HandleFence(note wire.Note, now time.Time) {
	p := t.peers[note.Sender.ID]
	switch {
	case len(note.Body) < markerLen:
		t.Stats.Drop(stats.DropMalformed)
	case note.Kind == wire.NoteMarker:
		t.sendNote(note.Sender, wire.NoteEcho, note.Body[:markerLen], now)
	case p != nil && p.state == fencingUD && binary.BigEndian.Uint64(note.Body) == p.fence.marker:
		p.fence.echoed = true
		p.advance(now)
	}
}

func (t *Table) sendNote(to wire.Station, kind wire.NoteKind, body []byte, now time.Time) {
	note := wire.Note{Kind: kind, Sender: t.Self, Body: body}
	t.scratch = note.AppendMessage(t.scratch[:0])
	t.SendControl(to, t.scratch, now)
}
