// Package peer keeps, for each remote interface, the packets that wait for it
// and the transport that carries them, and moves it between UD and RC without
// losing or reordering any.
package peer

import (
	"container/list"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"ipoibd/cm"
	"ipoibd/internal/outbox"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
	"ipoibd/ud"
)

// Config holds what a table needs for life.
type Config struct {
	Datagrams   *ud.Link
	Connections *cm.Manager
	Outbox      *outbox.Outbox
	Stats       *stats.Set
	Rand        *rand.Rand
	Log         *slog.Logger

	// OwnsQP1 says that standard connection messages are ours to send.
	OwnsQP1 bool
	// KernelDial is nil if the kernel can connect for us, or else why not.
	KernelDial error

	// TooBig tells the sender of p that its path takes only mtu.
	TooBig func(p packet.Packet, mtu int)
	// Suspect says that a peer has stopped answering.
	Suspect func(id wire.ID, now time.Time)
}

// Policy holds what may change at any time.
type Policy struct {
	MaxPeers    int
	QueueBytes  int
	IdleTimeout time.Duration
}

// Table holds an interface's peers. Use it only while the datagram link is Ready.
type Table struct {
	Config
	Policy
	// Self is what our notes say of us.
	Self wire.Station
	// InterfaceMTU is the interface's at present. A larger packet was sent before
	// it was lowered, and is no reason to lower anything else.
	InterfaceMTU int

	connected bool
	peers     map[wire.ID]*peer
	order     list.List // of the peers, so that walks repeat exactly
	busy      []*peer   // those that wait for the adapter
	unsettled int
	timers    when.Queue[*peer]
	markers   uint64
	scratch   []byte

	// pausedFor is the peer for whose sake the TUN is not being read.
	pausedFor   *peer
	pausedUntil time.Time
}

// New returns an empty table, in datagram mode. Set its Policy and Self before use.
func New(c Config) *Table {
	return &Table{Config: c, peers: map[wire.ID]*peer{}, markers: c.Rand.Uint64()}
}

// Send sends an IP packet to a station, or keeps a copy until it can.
func (t *Table) Send(to wire.Station, p packet.Packet, now time.Time) {
	if peer := t.find(to, now); peer != nil {
		peer.send(p, now)
	}
}

// SendControl sends one of the link's own messages, over UD and ahead of any queue.
func (t *Table) SendControl(to wire.Station, message []byte, now time.Time) {
	if p := t.find(to, now); p != nil {
		p.route.SendControl(message, now)
	}
}

// Path returns the path to a station. With no error and not found, it is being
// asked for.
func (t *Table) Path(to wire.Station, now time.Time) (path verbs.Path, found bool, err error) {
	p := t.find(to, now)
	if p == nil {
		return path, false, errTableFull
	}
	if !p.route.Prepare(now) {
		return path, false, p.route.Err()
	}
	return p.route.Path(), p.route.Lane() != nil, nil
}

// find returns the peer for a station, or nil and counts a drop if the table is full.
func (t *Table) find(station wire.Station, now time.Time) *peer {
	p := t.peers[station.ID]
	if p == nil {
		if len(t.peers) >= t.MaxPeers && !t.evict(now) {
			t.Stats.Drop(stats.DropNeighbourLimit)
			return nil
		}
		p = t.newPeer(station, now)
	}
	p.lastUse = now
	return p
}

// evict forgets an idle peer that nothing waits for, such as one that has restarted.
func (t *Table) evict(now time.Time) bool {
	const candidates, idle = 64, time.Second
	for range min(candidates, t.order.Len()) {
		p := t.order.Front().Value.(*peer)
		if p.conn == nil && p.queue.Empty() && !p.route.Asking() && now.Sub(p.lastUse) >= idle {
			p.remove(now)
			return true
		}
		t.order.MoveToBack(p.listed)
	}
	return false
}

// Heard takes note of what a station has just said of itself, and from where.
func (t *Table) Heard(station wire.Station, from verbs.Source, now time.Time) {
	p := t.peers[station.ID]
	if p == nil {
		return
	}
	if p.route.Lane() != nil && from.LID != 0 && from.LID != p.route.Path().DLID {
		p.route.Refresh(now)
	}
	if station != p.station {
		p.station = station
		p.forgetFailures()
		p.advance(now)
	}
}

// Greeted tries a failed connection again at once: a hello may mean that the
// peer's link has come back.
func (t *Table) Greeted(id wire.ID, now time.Time) {
	if p := t.peers[id]; p != nil && p.err != nil && !isLasting(p.err) {
		p.retryAt = time.Time{}
		p.advance(now)
	}
}

// SetConnected starts moving every peer that is in use to the mode's transport.
func (t *Table) SetConnected(connected bool, now time.Time) {
	t.connected = connected
	t.each(func(p *peer) { p.setAwaited(true) })
	t.Reconsider(now)
}

// Reconsider looks at every peer afresh, after a change of policy.
func (t *Table) Reconsider(now time.Time) {
	t.each(func(p *peer) {
		p.forgetFailures()
		p.advance(now)
	})
}

// Settled reports whether every move that SetConnected started has ended.
func (t *Table) Settled() bool { return t.unsettled == 0 }

// Busy reports whether any peer's packets wait for the adapter.
func (t *Table) Busy() bool { return len(t.busy) > 0 }

// RefreshPaths asks for every path again, while the old ones serve.
func (t *Table) RefreshPaths(now time.Time) {
	t.each(func(p *peer) { p.route.Refresh(now) })
}

// Clear forgets every peer, for a link that has gone down.
func (t *Table) Clear(now time.Time) {
	t.each(func(p *peer) { p.remove(now) })
}

func (t *Table) each(do func(*peer)) {
	for e := t.order.Front(); e != nil; {
		p := e.Value.(*peer)
		e = e.Next() // do may remove p
		do(p)
	}
}

// Resume goes on with the peers that wait for the adapter, and reports whether
// any of them got further.
func (t *Table) Resume(now time.Time) (progress bool) {
	t.busy = slices.DeleteFunc(t.busy, func(p *peer) bool {
		if p.listed != nil && p.resume(now) {
			progress = true
		}
		p.busy = p.listed != nil && p.waitsForAdapter()
		return !p.busy
	})
	return progress
}

// PausedUntil returns the time until which the TUN should not be read, or zero.
func (t *Table) PausedUntil(now time.Time) time.Time {
	switch p := t.pausedFor; {
	case p == nil:
	case !p.queue.Empty() && now.Before(t.pausedUntil):
		return t.pausedUntil
	default:
		t.pausedFor = nil
	}
	return time.Time{}
}

// Deadline is when Tick is next due.
func (t *Table) Deadline() time.Time { return t.timers.Next() }

// Tick runs the timers that are due.
func (t *Table) Tick(now time.Time) {
	for p, ok := t.timers.Pop(now); ok; p, ok = t.timers.Pop(now) {
		p.expire(now)
	}
}
