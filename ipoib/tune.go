package ipoib

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"ipoibd/cm"
	"ipoibd/internal/neigh"
	"ipoibd/internal/peer"
)

// tune puts new settings in force.
func (e *engine) tune(s Settings, now time.Time) error {
	if e.closing.phase != running {
		return ErrClosed
	}
	if err := s.Validate(); err != nil {
		return err
	}
	if s.PublishATS && e.sa == nil {
		return errors.New("ats.publish needs a subnet administrator, which only InfiniBand has: set it to 0")
	}
	if embedded, ok := e.port.(interface {
		SetPeers([]netip.Addr, []netip.Prefix) error
	}); ok {
		if err := embedded.SetPeers(s.Peers, s.Allow); err != nil {
			return err
		}
	} else if len(s.Peers)+len(s.Allow) > 0 {
		return errors.New("peers and allowed sources are for the embedded adapter: remove them, or choose it with --underlay")
	}

	before := e.settings
	e.settings = s
	e.datagrams.MaxGroups = s.MaxGroups
	e.peers.Policy = peer.Policy{MaxPeers: s.MaxNeighbours, QueueBytes: s.PeerQueueBytes, IdleTimeout: s.IdleTimeout}
	e.neighbours.Policy = neigh.Policy{
		MaxEntries: s.MaxNeighbours, ReachableTime: s.ReachableTime, RetransTime: s.RetransmitTime, KeepTime: s.StaleTime,
	}
	e.connections.SetPolicy(cm.Policy{Accept: s.AcceptConnections, MaxConnections: s.MaxConnections, IdleTimeout: s.IdleTimeout})
	if e.link.up && (e.updateSelf() || !slices.Equal(s.Peers, before.Peers)) {
		e.announce(now)
	}
	if s.MaxGroups != before.MaxGroups {
		e.listen(now)
	}
	if s.PublishATS != before.PublishATS {
		e.ats.dueAt = now
	}
	if s.Mode != before.Mode {
		e.startSwitch(now)
	}
	e.applyMTU()
	if s.IdleTimeout != before.IdleTimeout || s.MaxConnections != before.MaxConnections {
		e.peers.Reconsider(now)
	}
	return nil
}
