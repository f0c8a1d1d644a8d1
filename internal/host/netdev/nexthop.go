package netdev

import (
	"net/netip"

	"ipoibd/internal/host"
)

// hopsPerGeneration bounds the cache, which holds two generations.
const hopsPerGeneration = 8192

type hop = host.Hop

type flow struct{ src, dst netip.Addr }

// NextHop returns the neighbour that a packet from src to dst is for, which may
// be of the other IP family. dst must not be multicast. Answers are cached, and
// a cached one costs no allocation.
func (l *Link) NextHop(src, dst netip.Addr) (netip.Addr, HopKind) {
	c, f := &l.hops, flow{src, dst}
	if f != c.last {
		h, ok := c.get(f)
		if !ok {
			if h, ok = withoutRoute(dst); !ok {
				var err error
				if h, err = l.routes.find(src, dst); err != nil {
					return netip.Addr{}, NoHop
				}
			}
			c.put(f, h)
		}
		c.last, c.lastHop = f, h
	}
	return c.lastHop.Addr, c.lastHop.Kind
}

// Expire forgets all next hops. Call it every half minute or so while packets
// flow: the kernel follows ICMP redirects without announcing it.
func (l *Link) Expire() {
	l.hops.clear()
	l.routes = router{kernel: l.kernel, index: l.index}
}

// hopCache keeps the flows in use. When the young generation is full it replaces
// the old, so a sweep of addresses evicts only flows that were idle meanwhile.
type hopCache struct {
	last       flow
	lastHop    hop
	young, old map[flow]hop
}

func (c *hopCache) get(f flow) (hop, bool) {
	h, ok := c.young[f]
	if !ok {
		if h, ok = c.old[f]; ok {
			c.put(f, h)
		}
	}
	return h, ok
}

func (c *hopCache) put(f flow, h hop) {
	if len(c.young) == hopsPerGeneration {
		c.young, c.old = c.old, c.young
		clear(c.young)
	}
	if c.young == nil {
		c.young = make(map[flow]hop)
	}
	c.young[f] = h
}

func (c *hopCache) clear() { *c = hopCache{} }
