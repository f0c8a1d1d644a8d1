package peer

import (
	"errors"
	"fmt"

	"ipoibd/internal/wire"
)

var (
	errIdle       = errors.New("idle: the next packet opens a connection")
	errConnecting = errors.New("connecting")
)

// Info is what `status` shows of a peer.
type Info struct {
	Station     wire.Station
	OnRC        bool
	MTU         int
	QueuedBytes int
	Awaited     bool // its move since the last switch has not ended

	// Reason puts these together, since formatting is no work for the loop.
	cause  error
	format string
}

// Reason says why the peer is not on RC, in connected mode.
func (i *Info) Reason() string {
	if i.cause == nil {
		return ""
	}
	return fmt.Sprintf(i.format, i.cause)
}

// Describe reports on a station, whether or not anything was sent to it lately.
func (t *Table) Describe(station wire.Station) Info {
	info := Info{Station: station, MTU: t.datagramMTU(station)}
	p := t.peers[station.ID]
	if p != nil {
		info = Info{Station: p.station, MTU: p.mtu(), QueuedBytes: p.queue.Bytes(), Awaited: p.awaited}
		info.OnRC = p.state == onRC || p.state == drainingRC
	}
	if !t.policy.Connected || info.OnRC {
		return info
	}
	info.format = "%v"
	switch _, impossible := t.channel(info.Station); {
	case impossible != nil:
		info.cause = impossible
	case p == nil || p.dormant:
		info.cause = errIdle
	case p.route.Lane() == nil && p.route.Err() != nil:
		info.cause, info.format = p.route.Err(), "no path: %v"
	case p.err != nil:
		info.cause, info.format = p.err, "%v; will try again"
	default:
		info.cause = errConnecting
	}
	return info
}
