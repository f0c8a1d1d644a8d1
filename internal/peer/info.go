package peer

import (
	"fmt"

	"ipoibd/internal/wire"
)

// Info is what `status` shows of a peer.
type Info struct {
	Station     wire.Station
	OnRC        bool
	MTU         int
	Reason      string // why it is not on RC, in connected mode
	QueuedBytes int
	Awaited     bool // its move since the last switch has not ended
}

// Describe reports on a station, whether or not anything was sent to it lately.
func (t *Table) Describe(station wire.Station) Info {
	info := Info{Station: station, MTU: t.datagramMTU(station)}
	p := t.peers[station.ID]
	if p != nil {
		info = Info{Station: p.station, MTU: p.mtu(), QueuedBytes: p.queue.Bytes(), Awaited: p.awaited}
		info.OnRC = p.state == onRC || p.state == drainingRC
	}
	if !t.connected || info.OnRC {
		return info
	}
	switch _, impossible := t.carrier(info.Station); {
	case impossible != nil:
		info.Reason = impossible.Error()
	case p == nil || p.dormant:
		info.Reason = "idle: the next packet opens a connection"
	case p.route.Lane() == nil && p.route.Err() != nil:
		info.Reason = fmt.Sprintf("no path: %v", p.route.Err())
	case p.err != nil:
		info.Reason = fmt.Sprintf("%v; will try again", p.err)
	default:
		info.Reason = "connecting"
	}
	return info
}
