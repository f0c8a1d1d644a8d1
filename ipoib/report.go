package ipoib

import (
	"cmp"
	"net/netip"
	"slices"

	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
	"ipoibd/ud"
)

func (e *engine) status() Status {
	// The kernel counts this one, as only it sees the packets.
	if state, err := e.kernel.State(); err == nil {
		e.stats.Drops[stats.DropTUNQueueFull] = state.QueueDrops
	}
	address := e.linkAddress()
	s := Status{
		Name: e.name, Up: e.link.up, Waiting: e.waiting(), Mode: e.settings.Mode,
		MTU: e.host.mtu, DatagramMTU: e.datagramMTU(), MaxMTU: e.maxMTU(),
		LinkAddress: address.String(), QPN: uint32(address.QPN), PKey: uint16(e.link.pkey),
		Port: portStatus(&e.link.port), AcceptsFrom: e.acceptsFrom(),
		Addresses: []AddressStatus{}, Groups: []GroupStatus{}, Peers: e.peerStatuses(false),
		Neighbours: e.neighbours.Len(), QueuePairs: e.endpoint.QueuePairs(),
		Counters: byName(stats.CountLabels[:], e.stats.Counts[:]),
		Drops:    byName(stats.DropLabels[:], e.stats.Drops[:]),
	}
	for _, a := range e.host.addresses {
		status := AddressStatus{Address: a.Prefix}
		if rival, contested := e.neighbours.Rival(a.Prefix.Addr()); contested {
			status.DuplicateOf = rival.String()
		}
		s.Addresses = append(s.Addresses, status)
	}
	for _, g := range e.datagrams.Groups() {
		s.Groups = append(s.Groups, groupStatus(g))
	}
	return s
}

func byName(labels []stats.Label, values []uint64) map[string]uint64 {
	named := make(map[string]uint64, len(labels))
	for n, label := range labels {
		named[label.Name] = values[n]
	}
	return named
}

func (e *engine) acceptsFrom() string {
	switch {
	case !e.settings.AcceptConnections:
		return "none"
	case e.ownsQP1:
		return "all"
	}
	return "ipoibd"
}

func portStatus(p *verbs.PortInfo) PortStatus {
	s := PortStatus{
		Adapter: "verbs", Device: p.Device, Number: p.Number, LinkLayer: "Ethernet",
		GID: p.GID.String(), GUID: p.PortGUID.String(), LID: uint16(p.LID),
	}
	if p.Embedded {
		s.Adapter = "embedded"
	}
	if p.LinkLayer == verbs.InfiniBand {
		s.LinkLayer = "InfiniBand"
	}
	return s
}

func groupStatus(g ud.Group) GroupStatus {
	s := GroupStatus{MGID: g.MGID.String(), MLID: uint16(g.Path.DLID)}
	switch {
	case g.Joined && g.Member:
		s.State = "joined"
	case g.Joined:
		s.State = "send-only"
	case g.Err != nil:
		s.State, s.Reason = "failed", g.Err.Error()
	default:
		s.State = "joining"
	}
	return s
}

// peerStatuses lists, in no order, the stations that have an address in the
// neighbour table, or only those that the last switch still waits for.
func (e *engine) peerStatuses(awaitedOnly bool) []PeerStatus {
	statuses := []PeerStatus{}
	index := map[wire.ID]int{}
	for ip, station := range e.neighbours.All() {
		if n, listed := index[station.ID]; listed {
			statuses[n].Addresses = append(statuses[n].Addresses, ip)
			continue
		}
		info := e.peers.Describe(station)
		if awaitedOnly && !info.Awaited {
			continue
		}
		status := PeerStatus{
			LinkAddress: info.Station.String(), Addresses: []netip.Addr{ip}, Transport: "UD", MTU: info.MTU,
			Reason: info.Reason, Ipoibd: info.Station.IsIpoibd(), QueuedBytes: info.QueuedBytes,
		}
		if info.OnRC {
			status.Transport = "RC"
		}
		index[station.ID] = len(statuses)
		statuses = append(statuses, status)
	}
	return statuses
}

func sortPeers(peers []PeerStatus) {
	for _, p := range peers {
		slices.SortFunc(p.Addresses, netip.Addr.Compare)
	}
	slices.SortFunc(peers, func(a, b PeerStatus) int {
		return cmp.Or(a.Addresses[0].Compare(b.Addresses[0]), cmp.Compare(a.LinkAddress, b.LinkAddress))
	})
}
