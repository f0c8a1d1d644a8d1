package cm

import (
	"time"

	"ipoibd/internal/mad"
	"ipoibd/internal/when"
)

// Farewells leave in bursts that an adapter's control slots can take.
const (
	farewellBurst = 16
	farewellPause = 5 * time.Millisecond
)

// farewell is the DREQ of a connection that ended while the link was down.
type farewell struct {
	to   route
	dreq mad.CM
}

// DropAccepted ends every accepted connection and frees its queue pair at once.
// It is for a link that is lost or shutting down.
func (m *Manager) DropAccepted(now time.Time) {
	m.farewellAt = time.Time{}
	for _, c := range m.accepted() {
		if m.noteData(c, now); c.machine.state == established {
			m.farewells = append(m.farewells, farewell{c.route, c.machine.message(mad.DREQ{QPN: c.machine.remoteQPN})})
		}
		m.discard(c, now)
	}
}

// ResendDisconnects tells the openers of dropped connections again, for a link that
// is back. One that missed the news would send into the void until its adapter
// gave up, which on InfiniBand takes half a minute.
func (m *Manager) ResendDisconnects(now time.Time) {
	if len(m.farewells) > 0 {
		m.farewellAt = now
	}
}

// RepeatFarewells is the former name of ResendDisconnects.
//
// Deprecated: Use ResendDisconnects.
func (m *Manager) RepeatFarewells(now time.Time) { m.ResendDisconnects(now) }

func (m *Manager) sendFarewells(now time.Time) {
	if !when.Due(m.farewellAt, now) {
		return
	}
	burst := min(len(m.farewells), farewellBurst)
	for _, f := range m.farewells[:burst] {
		// The DREP is no stray, however long the link was down.
		if !m.timeWait.usesID(f.dreq.Sender) {
			m.timeWait.add(f.dreq.Sender, requestKey{m.senderOf(f.to), f.dreq.Receiver}, false, now)
		}
		m.send(f.to, f.dreq)
	}
	m.farewells, m.farewellAt = m.farewells[burst:], now.Add(farewellPause)
	if len(m.farewells) == 0 {
		m.farewells, m.farewellAt = nil, time.Time{}
	}
}
