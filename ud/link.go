// Package ud is the datagram path (RFC 4391): the broadcast group that defines
// a link, its other multicast groups, and routes to single interfaces.
//
// It is a part of package ipoib, which is the API for embedding.
package ud

import (
	"cmp"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"ipoibd/internal/outbox"
	"ipoibd/internal/stats"
	"ipoibd/internal/subnet"
	"ipoibd/internal/verbs"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

// Config holds what a link needs for life.
type Config struct {
	Endpoint verbs.Endpoint
	Subnet   subnet.Subnet
	Outbox   *outbox.Outbox
	Stats    *stats.Set
	Rand     *rand.Rand
	Log      *slog.Logger
	// BeforeLeave runs before the subnet is asked to leave a group.
	BeforeLeave func(now time.Time)
}

// Link is an interface's presence on one partition.
type Link struct {
	// MaxGroups bounds the groups joined or sent to.
	MaxGroups int

	cfg  Config
	pkey wire.PKey
	// shared says that another interface uses the same port. The subnet
	// administrator cannot tell its leaves from ours, so we join again and again.
	shared bool

	broadcast *group // nil while stopped
	groups    map[wire.GID]*group
	blocked   []*group // those with packets that the adapter had no room for
	// rejoining says that the other groups wait for the broadcast join, whose
	// parameters they copy.
	rejoining bool
	// smallest is the least MTU below ours that an ipoibd has announced.
	smallest portMTU

	timers when.Queue[func(time.Time)]
}

// New returns a stopped link.
func New(c Config) *Link { return &Link{cfg: c, groups: map[wire.GID]*group{}} }

// Join joins the partition's broadcast group, and then every other group that
// the link is in. Call it to start, and whenever the fabric may have forgotten
// us; traffic flows meanwhile.
func (l *Link) Join(pkey wire.PKey, shared bool, now time.Time) {
	l.pkey, l.shared = pkey, shared
	if l.broadcast == nil {
		l.broadcast = l.newGroup(wire.BroadcastMGID(pkey))
		l.broadcast.member = true
	}
	l.rejoining = true
	l.broadcast.rejoin(now)
}

// Stop forgets every group. With leave it tells the fabric too, which a port
// that is down cannot.
func (l *Link) Stop(leave bool, now time.Time) {
	for _, g := range l.sortedGroups() {
		g.remove(leave, stats.DropLinkDown, now)
	}
	l.broadcast, l.smallest = nil, portMTU{}
}

// Ready reports whether the broadcast group is joined.
func (l *Link) Ready() bool { return l.broadcast != nil && l.broadcast.address != nil }

// Err says why the last try to join the broadcast group failed.
func (l *Link) Err() error {
	if l.broadcast == nil {
		return nil
	}
	return l.broadcast.err
}

// Joining reports whether a group that the host listens to has had no answer yet.
func (l *Link) Joining() bool {
	for _, g := range l.groups {
		if g.member && !g.attached && g.err == nil {
			return true
		}
	}
	return false
}

// MTU is the largest IP packet in one datagram, for a link that is Ready.
func (l *Link) MTU() int { return l.broadcast.path.MTU - wire.HeaderLen }

// QKey is the link's Q_Key, for a link that is Ready.
func (l *Link) QKey() uint32 { return l.broadcast.qkey }

// NoteMTU keeps group packets within what each port on the link takes: RoCE has
// no manager to make them agree. It reports whether the port that set the limit
// has raised it, after which the others must be heard again. The link must be Ready.
func (l *Link) NoteMTU(port wire.GID, mtu int) (lifted bool) {
	lifted = port == l.smallest.port && mtu > l.smallest.mtu
	if lifted {
		l.smallest = portMTU{}
	}
	if mtu < l.groupMTU() {
		l.smallest = portMTU{port, mtu}
	}
	return lifted
}

type portMTU struct {
	port wire.GID
	mtu  int
}

func (l *Link) groupMTU() int { return cmp.Or(l.smallest.mtu, l.MTU()) }

// Resume sends group packets that had found the adapter full, and reports
// whether any left.
func (l *Link) Resume() (progress bool) {
	l.blocked = slices.DeleteFunc(l.blocked, func(g *group) bool {
		if g.address != nil && g.queue.Drain(g.currentLane()) {
			progress = true
		}
		g.blocked = g.address != nil && !g.queue.Empty()
		return !g.blocked
	})
	return progress
}

// Deadline is when Tick is next due.
func (l *Link) Deadline() time.Time { return l.timers.Next() }

// Tick runs the timers that are due.
func (l *Link) Tick(now time.Time) {
	for expire, ok := l.timers.Pop(now); ok; expire, ok = l.timers.Pop(now) {
		expire(now)
	}
}

// SendOnce sends a control message along a path that needs no looking up.
func (l *Link) SendOnce(path verbs.Path, qpn wire.QPN, message []byte) error {
	var t target
	if err := t.open(l, path, wire.ID{GID: path.DGID, QPN: qpn}); err != nil {
		return err
	}
	t.sendControl(l, message)
	t.close()
	return nil
}
