package neigh

import (
	"container/list"
	"net/netip"
	"time"

	"ipoibd/internal/outbox"
	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

// state is that of RFC 4861, section 7.3.2, for IPv4 too. DELAY is the first
// wait of PROBE: it gives no upper layer a chance, as a TUN hears from none.
type state uint8

const (
	incomplete state = iota
	reachable
	stale
	probe
)

const (
	// maxIncomplete keeps a sweep of unused addresses from filling the table.
	maxIncomplete = 4096
	// A probe asks the known station first, then the whole link in case the
	// address has moved unannounced.
	unicastProbes = 2
	probes        = 4
)

// resolveWaits are the waits after each request, in eighths of RetransTime. The
// first is short because an address that was just added may not answer yet.
var resolveWaits = [...]time.Duration{1, 4, 8, 8}

// waitingBytes bounds the packets that wait for one neighbour.
var waitingBytes = 4 << 20

type entry struct {
	ip      netip.Addr
	state   state
	station wire.Station
	source  netip.Addr // of the packet that made us ask
	asked   int
	waiting outbox.Queue
	timer   when.Timer[*entry]
	listed  *list.Element // in Table.incomplete or Table.stale
}

// use returns the entry for ip, and starts whatever asking its use calls for.
func (t *Table) use(ip, source netip.Addr, now time.Time) *entry {
	e := t.entries[ip]
	switch {
	case e == nil:
		if t.incomplete.Len() >= maxIncomplete {
			t.evict(&t.incomplete, stats.DropNeighbourLimit)
		}
		if e = t.create(ip); e != nil {
			e.source = source
			t.enter(e, incomplete, now)
		}
	case e.state == stale:
		e.source = source
		t.enter(e, probe, now)
	}
	return e
}

// create makes room at the cost of an unresolved or an unused entry, never of a
// live one.
func (t *Table) create(ip netip.Addr) *entry {
	for len(t.entries) >= t.MaxEntries {
		switch {
		case t.incomplete.Len() > 0:
			t.evict(&t.incomplete, stats.DropNeighbourLimit)
		case t.stale.Len() > 0:
			t.evict(&t.stale, stats.DropNeighbourLimit)
		default:
			return nil
		}
	}
	e := &entry{ip: ip, waiting: t.Outbox.NewLowQueue(&waitingBytes, stats.DropNeighbourQueueFull)}
	t.entries[ip] = e
	return e
}

func (t *Table) evict(from *list.List, reason stats.Drop) {
	e := from.Front().Value.(*entry)
	e.waiting.Discard(reason)
	t.remove(e)
}

func (t *Table) remove(e *entry) {
	t.unlist(e)
	t.timers.Stop(&e.timer)
	delete(t.entries, e.ip)
}

func (t *Table) unlist(e *entry) {
	if e.listed != nil {
		// Remove ignores an element of another list.
		t.incomplete.Remove(e.listed)
		t.stale.Remove(e.listed)
		e.listed = nil
	}
}

func (t *Table) enter(e *entry, s state, now time.Time) {
	t.unlist(e)
	e.state, e.asked = s, 0
	switch s {
	case incomplete:
		e.listed = t.incomplete.PushBack(e)
		t.expire(e, now)
	case reachable:
		t.timers.Set(&e.timer, e, now.Add(when.Backoff(0, t.ReachableTime, t.ReachableTime, t.Rand)))
	case stale:
		e.listed = t.stale.PushBack(e)
		t.timers.Set(&e.timer, e, now.Add(t.KeepTime))
	case probe:
		t.timers.Set(&e.timer, e, now.Add(t.RetransTime/8))
	}
}

func (t *Table) expire(e *entry, now time.Time) {
	switch {
	case e.state == reachable:
		t.enter(e, stale, now)
	case e.state == stale:
		t.remove(e)
	case e.state == incomplete && e.asked < len(resolveWaits):
		t.ask(e, false, t.RetransTime*resolveWaits[e.asked]/8, now)
	case e.state == probe && e.asked < probes:
		t.ask(e, e.asked < unicastProbes, t.RetransTime/2, now)
	default:
		t.Log.Debug("neighbour does not answer", "ip", e.ip)
		t.remove(e)
		e.waiting.Each(func(p packet.Packet) {
			t.Stats.Drop(stats.DropUnreachable)
			t.Link.Unreachable(p)
		})
	}
}

func (t *Table) ask(e *entry, unicast bool, wait time.Duration, now time.Time) {
	e.asked++
	t.timers.Set(&e.timer, e, now.Add(wait))
	source := t.sourceFor(e.ip, e.source)
	var to *wire.Station
	if unicast {
		to = &e.station
	}
	switch {
	case e.ip.Is4():
		t.sendARP(wire.ARP{SenderIP: source, TargetIP: e.ip}, to, now)
	case source.IsUnspecified():
		// That would be a probe, and make the neighbour doubt its own address.
	case unicast:
		t.sendND(wire.ND{Type: wire.NeighbourSolicitation, Src: source, Dst: e.ip, Target: e.ip}, to, now)
	default:
		t.sendND(wire.ND{Type: wire.NeighbourSolicitation, Src: source, Dst: wire.SolicitedNode(e.ip), Target: e.ip}, nil, now)
	}
}

// evidence is how much a message proves about the station that it names.
type evidence uint8

const (
	overheard evidence = iota // updates an entry, but makes none
	addressed                 // it wants something of us, so we will need the entry
	answered                  // it heard our request, so the path works both ways
)

// learn records that ip is at station.
func (t *Table) learn(ip netip.Addr, station wire.Station, proof evidence, now time.Time) {
	e := t.entries[ip]
	if e == nil && proof == addressed {
		if e = t.create(ip); e == nil {
			t.Stats.Drop(stats.DropNeighbourLimit)
		}
	}
	if e == nil {
		return
	}
	moved := e.station.ID != station.ID
	if moved && e.state != incomplete {
		t.Log.Debug("neighbour moved", "ip", ip, "to", station.ID)
	}
	e.station = station
	if proof == answered {
		t.enter(e, reachable, now)
	} else if moved {
		t.enter(e, stale, now)
	}
	e.waiting.Each(func(p packet.Packet) { t.Link.Forward(station, p, now) })
}
