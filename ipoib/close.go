package ipoib

import (
	"errors"
	"time"

	"ipoibd/internal/when"
)

// Closing waits for the fabric twice, each time briefly.
const (
	drainTime    = 300 * time.Millisecond
	farewellTime = 500 * time.Millisecond
)

type closePhase uint8

const (
	running  closePhase = iota
	draining            // connections deliver what they hold, and are closed
	leaving             // the subnet administrator hears that we go
	ended
)

type closeState struct {
	phase    closePhase
	deadline time.Time
}

func (e *engine) shutDown(now time.Time) {
	if e.closing.phase != running {
		return
	}
	e.closing = closeState{draining, now.Add(drainTime)}
	e.switching = switchState{number: e.switching.number + 1, raised: e.switching.raised}
	e.peers.SetConnected(false, now)
}

// die ends the interface for a cause that cannot be mended. A nil one is no cause.
func (e *engine) die(cause error) {
	if cause != nil && e.fatal == nil && e.closing.phase == running {
		e.fatal = cause
	}
}

func (e *engine) advanceClose(now time.Time) {
	c := &e.closing
	if e.fatal != nil {
		e.shutDown(now)
	}
	if c.phase == draining && (e.peers.Settled() && !e.peers.Busy() || when.Due(c.deadline, now)) {
		*c = closeState{leaving, now.Add(farewellTime)}
		e.publishATS(nil, now)
		e.datagrams.Stop(true, now)
		e.followLink(now)
	} else if c.phase == leaving && (!e.subnet.Busy() || when.Due(c.deadline, now)) {
		c.phase = ended
	}
	if c.phase == leaving && !e.subnet.Busy() {
		c.deadline = now // after one more turn, in which our last messages leave
	}
}

func (e *engine) finished() bool { return e.closing.phase == ended }

// release frees everything, also of an engine that was only partly made.
func (e *engine) release() {
	e.monitors.closeAll()
	if e.endpoint != nil {
		e.closeErr = e.endpoint.Close()
	}
	e.closeErr = errors.Join(e.closeErr, e.port.Close(), e.kernel.Close(), e.tun.Close())
}
