package soft

import (
	"encoding/binary"
	"time"

	"ipoibd/internal/verbs"
)

// A generation of twins ends at this age or size. The two copies of a packet
// wait in different sockets, so a full socket buffer can lie between them.
const (
	twinAge   = 2 * time.Second
	twinLimit = 32 << 10
)

// twins remembers recent group packets, so that one that comes both by
// multicast and as a peer's copy is delivered once. Packets that come the same
// way are never twins: a sender need not number its datagrams at all.
type twins struct {
	young, old map[uint64]bool // whether the first came by multicast
	born       time.Time
}

// isSecond records a packet, and reports whether it has come the other way too.
func (t *twins) isSecond(from verbs.Source, psn uint32, multicast bool, now time.Time) bool {
	key := uint64(from.QPN)
	for i := 0; i < len(from.GID); i += 4 {
		key = (key ^ key>>32) * 0x9e3779b97f4a7c15
		key += uint64(binary.BigEndian.Uint32(from.GID[i:])) << 24
	}
	key ^= uint64(psn)

	first, seen := t.young[key]
	if !seen {
		first, seen = t.old[key]
	}
	if seen {
		return first != multicast
	}
	if len(t.young) >= twinLimit || now.Sub(t.born) >= twinAge {
		t.young, t.old, t.born = t.old, t.young, now
		clear(t.young)
	}
	if t.young == nil {
		t.young = map[uint64]bool{}
	}
	t.young[key] = multicast
	return false
}
