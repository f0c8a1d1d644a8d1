package ipoib

import (
	"time"

	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

const (
	// backlogTime bounds the wait for the TUN to run empty, which under a flood it
	// never does. Large packets that come later are cut to fit.
	backlogTime = 20 * time.Millisecond
	// switchTime bounds the wait for peers. Those that are late move by themselves.
	switchTime = 2 * time.Second
)

type switchPhase uint8

const (
	settled     switchPhase = iota
	emptyingTUN             // to datagram: large packets from before still leave over RC
	movingPeers
)

// switchState is the reconciler that follows the latest requested mode.
type switchState struct {
	number   uint64 // tells one switch from the next
	phase    switchPhase
	deadline time.Time
	raised   bool // the device may have connected mode's MTU
}

// startSwitch abandons any switch under way for one to the mode in the settings.
// The MTU is high only while the peers are on RC: it drops first and rises last.
func (e *engine) startSwitch(now time.Time) {
	s := &e.switching
	s.number++
	e.stats.Add(stats.ModeSwitches, 1)
	e.log.Debug("switching mode", "to", e.settings.Mode)
	if e.settings.Mode == Datagram && s.raised {
		s.raised = false
		s.phase, s.deadline = emptyingTUN, now.Add(backlogTime)
		e.applyMTU()
		e.again = true
		return
	}
	e.movePeers(now)
	e.advanceSwitch(now)
}

func (e *engine) noteTUNEmpty(now time.Time) {
	if e.switching.phase == emptyingTUN {
		e.movePeers(now)
	}
}

func (e *engine) movePeers(now time.Time) {
	e.switching.phase, e.switching.deadline = movingPeers, now.Add(switchTime)
	e.peers.SetConnected(e.settings.Mode == Connected, now)
}

func (e *engine) advanceSwitch(now time.Time) {
	s := &e.switching
	if s.phase == emptyingTUN && when.Due(s.deadline, now) {
		e.movePeers(now)
	}
	if s.phase == movingPeers && (e.peers.Settled() || when.Due(s.deadline, now)) {
		s.phase, s.deadline, s.raised = settled, time.Time{}, e.settings.Mode == Connected
		e.applyMTU()
		e.log.Debug("mode switched", "mode", e.settings.Mode, "mtu", e.host.mtu)
	}
}

func (e *engine) switchOutcome() Switch {
	outcome := Switch{Mode: e.settings.Mode, MTU: e.host.mtu}
	if e.switching.phase == settled && !e.peers.Settled() {
		outcome.Unanswered = e.peerStatuses(true)
		sortPeers(outcome.Unanswered)
	}
	return outcome
}

// maxMTU is the most that the requested mode allows.
func (e *engine) maxMTU() int { return e.mtuLimit(e.settings.Mode == Connected) }

// mtuLimit keeps IPv6 alive even where a datagram holds less than it needs.
func (e *engine) mtuLimit(connected bool) int {
	if connected {
		return wire.ConnectedMTU
	}
	return max(e.datagramMTU(), packet.MinIPv6MTU)
}

// applyMTU gives the device the most that the mode and the operator allow.
func (e *engine) applyMTU() {
	mtu := e.mtuLimit(e.switching.raised)
	if e.settings.MTU != 0 {
		mtu = min(mtu, e.settings.MTU)
	}
	if mtu != e.host.mtu {
		err := e.kernel.SetMTU(mtu)
		if e.hostFailed(err); err == nil {
			e.host.mtu = mtu
		}
	}
	e.peers.InterfaceMTU = e.host.mtu
}
