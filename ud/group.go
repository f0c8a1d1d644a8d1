package ud

import (
	"errors"
	"time"

	"ipoibd/internal/outbox"
	"ipoibd/internal/stats"
	"ipoibd/internal/subnet"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

const (
	// sendOnlyIdle is how long a group that we only send to is kept unused.
	sendOnlyIdle = time.Minute
	// sharedRejoin bounds how long a leave by another interface on the same
	// port can cut us off.
	sharedRejoin = 10 * time.Second
	// echoRejoin follows a fabric event, which makes that interface leave its
	// groups at about the time that we join ours.
	echoRejoin = time.Second
)

// groupQueueBytes bounds the packets that wait for one group.
var groupQueueBytes = 1 << 20

type group struct {
	target
	link *Link
	mgid wire.GID
	qkey uint32

	member   bool // the host listens, rather than only sends
	attached bool
	// What we have asked the fabric for, and so must give back.
	askedMember, askedSendOnly bool
	// outdated says that the request under way was made before the last change.
	outdated bool
	echo     bool
	removed  bool

	queue    outbox.Queue
	blocked  bool
	lastSend time.Time
}

func (l *Link) newGroup(mgid wire.GID) *group {
	g := &group{link: l, mgid: mgid, queue: l.cfg.Outbox.NewQueue(&groupQueueBytes, stats.DropGroupQueueFull)}
	l.groups[mgid] = g
	return g
}

// rejoin repeats the join after a fabric event.
func (g *group) rejoin(now time.Time) {
	g.echo, g.failures = g.link.shared, 0
	g.join(now)
}

func (g *group) join(now time.Time) {
	if g.outdated = g.asking; g.outdated {
		return
	}
	g.asking = true
	g.link.timers.Stop(&g.timer)
	membership := subnet.SendOnly
	if g.member {
		membership, g.askedMember = subnet.Member, true
	}
	g.askedSendOnly = g.askedSendOnly || !g.member
	g.link.cfg.Subnet.Join(g.mgid, membership, now, g.answered)
}

func (g *group) answered(answer subnet.Group, err error, now time.Time) {
	switch g.asking = false; {
	case g.removed:
		return
	case g.outdated:
		g.join(now)
		return
	case err == nil:
		err = g.adopt(answer)
	}
	if err != nil {
		g.refused(err, now)
	}
	g.schedule(now)

	if l := g.link; err == nil && g == l.broadcast && l.rejoining {
		l.rejoining = false
		for _, other := range l.sortedGroups() {
			if other != g && (other.member || other.address != nil) {
				other.rejoin(now)
			}
		}
	}
}

// adopt makes the adapter follow the fabric's answer.
func (g *group) adopt(answer subnet.Group) error {
	l, endpoint := g.link, g.link.cfg.Endpoint
	if g == l.broadcast {
		if err := endpoint.Bind(l.pkey, answer.QKey); err != nil {
			return err
		}
	}
	if answer.Path != g.path {
		g.detach()
	}
	if g.member && !g.attached {
		if err := endpoint.Attach(answer.Path); err != nil {
			return err
		}
		g.attached = true
	}
	if err := g.open(l, answer.Path, wire.ID{GID: answer.Path.DGID, QPN: wire.MulticastQPN}); err != nil {
		g.path = answer.Path // the one to detach from
		return err
	}
	g.qkey, g.lane.Count = answer.QKey, stats.TxGroupPackets
	g.noteBacklog()
	return nil
}

func (g *group) refused(err error, now time.Time) {
	if g.member && g.failures == 0 {
		g.link.cfg.Log.Warn("multicast join failed", "mgid", g.mgid, "error", err)
	}
	g.fail(g.link, err, stats.DropNoGroup, now)
	// The switches keep forwarding while the subnet manager is away.
	if !errors.Is(err, subnet.ErrNoAnswer) {
		g.detach()
		g.close()
	}
	if g.address == nil {
		g.queue.Discard(stats.DropNoGroup)
	}
}

func (g *group) schedule(now time.Time) {
	var at time.Time
	switch {
	case g.err != nil && (g.member || g.address != nil):
		at = g.retryAt
	case g.echo:
		g.echo, at = false, now.Add(echoRejoin)
	case g.link.shared:
		at = now.Add(when.Backoff(0, sharedRejoin, sharedRejoin, g.link.cfg.Rand))
	}
	if !g.member {
		at = when.Earliest(at, g.lastSend.Add(sendOnlyIdle))
	}
	g.link.timers.Set(&g.timer, g.expire, at)
}

func (g *group) expire(now time.Time) {
	switch {
	case !g.member && when.Due(g.lastSend.Add(sendOnlyIdle), now):
		g.remove(true, stats.DropNoGroup, now)
	case g.member, g.address != nil:
		// Under some managers a group that we only send to dies with its last
		// listener, and comes back with another MLID.
		g.join(now)
	default:
		g.schedule(now)
	}
}

func (g *group) detach() {
	if g.attached {
		g.link.cfg.Endpoint.Detach(g.path)
		g.attached = false
	}
}

func (g *group) remove(leave bool, lost stats.Drop, now time.Time) {
	l := g.link
	g.removed = true
	delete(l.groups, g.mgid)
	l.timers.Stop(&g.timer)
	g.queue.Discard(lost)
	g.discardControl(l, lost)
	g.detach()
	g.close()
	if leave {
		l.cfg.BeforeLeave(now)
	}
	if leave && g.askedMember {
		l.cfg.Subnet.Leave(g.mgid, subnet.Member, now)
	}
	if leave && g.askedSendOnly {
		l.cfg.Subnet.Leave(g.mgid, subnet.SendOnly, now)
	}
}

// currentLane is for a group that has an address.
func (g *group) currentLane() *outbox.Lane {
	g.lane.MTU = min(g.path.MTU-wire.HeaderLen, g.link.groupMTU())
	return &g.lane
}

func (g *group) noteBacklog() {
	if !g.blocked && !g.queue.Empty() {
		g.blocked = true
		g.link.blocked = append(g.link.blocked, g)
	}
}
