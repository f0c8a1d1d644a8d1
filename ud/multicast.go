package ud

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/packet"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// Listen makes the link a member of these IP groups and of no others. The link
// must be Ready.
func (l *Link) Listen(groups []netip.Addr, now time.Time) {
	wanted := map[wire.GID]bool{l.broadcast.mgid: true}
	for _, ip := range groups {
		wanted[wire.GroupMGID(ip, l.pkey)] = true
	}
	for _, g := range l.sortedGroups() {
		if g.member && !wanted[g.mgid] {
			g.remove(true, stats.DropNoGroup, now)
		}
	}
	for _, ip := range groups {
		switch g := l.findGroup(ip, now); {
		case g == nil:
			l.cfg.Log.Warn("too many multicast groups: raise mcast.max_groups", "group", ip, "limit", l.MaxGroups)
		case !g.member:
			g.member, g.err, g.failures = true, nil, 0
			g.join(now)
		}
	}
}

// Multicast sends p to an IP group or to wire.Broadcast, in fragments if it is
// larger than a datagram. The link must be Ready.
func (l *Link) Multicast(ip netip.Addr, p packet.Packet, now time.Time) {
	switch g := l.sendingGroup(ip, now); {
	case g == nil:
	case g.address == nil:
		g.queue.Push(p)
	default:
		g.queue.Send(g.currentLane(), p)
		g.noteBacklog()
	}
}

// MulticastControl is Multicast for one of the link's own messages.
func (l *Link) MulticastControl(ip netip.Addr, message []byte, now time.Time) {
	if g := l.sendingGroup(ip, now); g != nil {
		g.sendControl(l, message)
	}
}

// sendingGroup returns the group to send one packet to, or counts it as dropped.
func (l *Link) sendingGroup(ip netip.Addr, now time.Time) *group {
	g := l.findGroup(ip, now)
	if g == nil {
		l.cfg.Stats.Drop(stats.DropGroupLimit)
		return nil
	}
	g.lastSend = now
	if g.shouldAsk(now) {
		g.join(now)
	}
	if !g.hopeful() {
		l.cfg.Stats.Drop(stats.DropNoGroup)
		return nil
	}
	return g
}

// findGroup returns nil if the table is full of groups that cannot give way.
func (l *Link) findGroup(ip netip.Addr, now time.Time) *group {
	mgid := wire.GroupMGID(ip, l.pkey)
	if g := l.groups[mgid]; g != nil {
		return g
	}
	if len(l.groups) >= l.MaxGroups && !l.evictSendOnly(now) {
		return nil
	}
	return l.newGroup(mgid)
}

// evictSendOnly drops the send-only group that has been unused for longest, so
// that a sweep of IPv6 addresses cannot shut others out. One with a request
// under way stays, which bounds the requests.
func (l *Link) evictSendOnly(now time.Time) bool {
	var oldest *group
	for _, g := range l.groups {
		if g.member || g.asking {
			continue
		}
		if oldest == nil || g.lastSend.Before(oldest.lastSend) || g.lastSend.Equal(oldest.lastSend) && compareGroups(g, oldest) < 0 {
			oldest = g
		}
	}
	if oldest != nil {
		oldest.remove(true, stats.DropGroupLimit, now)
	}
	return oldest != nil
}

// Group is a snapshot of one multicast group.
type Group struct {
	MGID   wire.GID
	Path   verbs.Path
	Member bool // rather than send-only
	Joined bool
	Err    error
}

// Groups describes every group, in the order of their MGIDs.
func (l *Link) Groups() []Group {
	var groups []Group
	for _, g := range l.sortedGroups() {
		joined := g.address != nil && g.attached == g.member
		groups = append(groups, Group{MGID: g.mgid, Path: g.path, Member: g.member, Joined: joined, Err: g.err})
	}
	return groups
}

func (l *Link) sortedGroups() []*group {
	return slices.SortedFunc(maps.Values(l.groups), compareGroups)
}

func compareGroups(a, b *group) int { return bytes.Compare(a.mgid[:], b.mgid[:]) }
