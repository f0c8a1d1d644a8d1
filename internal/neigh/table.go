// Package neigh is ARP and IPv6 neighbour discovery over one table. It does no
// I/O: events come in with the time, and messages go out through a Link.
package neigh

import (
	"container/list"
	"iter"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/outbox"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

// Link is where a table's output goes. It keeps no slice and does not call back.
type Link interface {
	// Multicast sends a message to an IP group or to wire.Broadcast.
	Multicast(group netip.Addr, message []byte, now time.Time)
	Unicast(to wire.Station, message []byte, now time.Time)
	// Forward sends an IP packet whose next hop is known.
	Forward(to wire.Station, p packet.Packet, now time.Time)
	// Unreachable tells the sender of p that its next hop is silent.
	Unreachable(p packet.Packet)
}

// Config holds what a table needs for life.
type Config struct {
	Link   Link
	Outbox *outbox.Outbox
	Stats  *stats.Set
	Rand   *rand.Rand
	Log    *slog.Logger
}

// Policy holds what may change at any time.
type Policy struct {
	MaxEntries                           int
	ReachableTime, RetransTime, KeepTime time.Duration
}

// Table maps the link's IP addresses to stations, and answers for our own.
type Table struct {
	Config
	Policy
	// Self is what we say of ourselves. Call Announce after changing it.
	Self wire.Station
	// Router sets the flag in our advertisements without which hosts would drop
	// their routes through us.
	Router bool

	entries map[netip.Addr]*entry
	timers  when.Queue[*entry]
	// The entries that may give way to new ones, oldest first.
	incomplete, stale list.List
	doubted           map[wire.ID]bool
	doubtAt           time.Time

	claims            map[netip.Addr]*claim
	claimOrder        []*claim
	claimTimers       when.Queue[*claim]
	claimsPausedUntil time.Time

	scratch []byte
}

// New returns an empty table. Set its Policy and Self before use.
func New(c Config) *Table {
	return &Table{Config: c, entries: map[netip.Addr]*entry{}, doubted: map[wire.ID]bool{}, claims: map[netip.Addr]*claim{}}
}

// Send forwards p to the station at hop, after resolving it if need be.
func (t *Table) Send(hop netip.Addr, p packet.Packet, now time.Time) {
	e := t.use(hop, p.Src(), now)
	switch {
	case e == nil:
		t.Stats.Drop(stats.DropNeighbourLimit)
	case e.state == incomplete:
		e.waiting.Push(p)
	default:
		t.Link.Forward(e.station, p, now)
	}
}

// Resolve starts resolving ip unless that is done or under way. It reports
// false if the table is full.
func (t *Table) Resolve(ip netip.Addr, now time.Time) bool {
	return t.use(ip, netip.Addr{}, now) != nil
}

// Lookup returns the station at ip if it is known, or whether it is being asked for.
func (t *Table) Lookup(ip netip.Addr) (station wire.Station, known, asking bool) {
	e := t.entries[ip]
	if e == nil {
		return station, false, false
	}
	return e.station, e.state != incomplete, e.state == incomplete
}

// All yields the resolved neighbours, in no order.
func (t *Table) All() iter.Seq2[netip.Addr, wire.Station] {
	return func(yield func(netip.Addr, wire.Station) bool) {
		for ip, e := range t.entries {
			if e.state != incomplete && !yield(ip, e.station) {
				return
			}
		}
	}
}

// Len counts the entries, resolved or not.
func (t *Table) Len() int { return len(t.entries) }

// doubtDelay gathers doubts, so that many peers that fail together cost few
// walks of the table.
const doubtDelay = 50 * time.Millisecond

// DoubtStation withdraws the belief that a station is reachable, so that the next
// packet for any of its addresses starts a check.
func (t *Table) DoubtStation(id wire.ID, now time.Time) {
	t.doubted[id] = true
	t.doubtAt = when.Earliest(t.doubtAt, now.Add(doubtDelay))
}

func (t *Table) applyDoubts(now time.Time) {
	var entries []*entry
	for _, e := range t.entries {
		if e.state == reachable && t.doubted[e.station.ID] {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *entry) int { return a.ip.Compare(b.ip) })
	for _, e := range entries {
		t.enter(e, stale, now)
	}
	clear(t.doubted)
	t.doubtAt = time.Time{}
}

// Flush forgets every resolved neighbour. Those that packets wait for stay.
func (t *Table) Flush() {
	for _, e := range t.entries {
		if e.state != incomplete {
			t.remove(e)
		}
	}
}

// Clear forgets everything, our own addresses too, for a link that has gone down.
func (t *Table) Clear(now time.Time) {
	t.SetAddresses(nil, now)
	t.Flush()
	for t.incomplete.Len() > 0 {
		t.evict(&t.incomplete, stats.DropLinkDown)
	}
}

// Deadline is when Tick is next due.
func (t *Table) Deadline() time.Time {
	return when.Earliest(when.Earliest(t.timers.Next(), t.doubtAt), t.nextClaim())
}

// Tick runs the timers that are due.
func (t *Table) Tick(now time.Time) {
	if when.Due(t.doubtAt, now) {
		t.applyDoubts(now)
	}
	for e, ok := t.timers.Pop(now); ok; e, ok = t.timers.Pop(now) {
		t.expire(e, now)
	}
	t.advanceClaims(now)
}
