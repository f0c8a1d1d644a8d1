package ibverbs

import (
	"cmp"
	"errors"

	"ipoibd/internal/api"
	"ipoibd/internal/verbs"
	"ipoibd/internal/verbs/ibverbs/ibv"
	"ipoibd/internal/verbs/slab"
)

// All queue memory is pinned. The defaults come to 12 MiB, and to 35 MiB once
// connections are in use in both directions.
const (
	// How many datagrams each queue holds for a full-size message. The defaults
	// can thus receive twice what one sender may have on its way.
	datagramsPerMessage = 8
	datagramsPerReceive = 4
	minDatagramReceives = 64
	reserveSlots        = 8
	controlSlots        = 64
	// One in firstShare large slots is pinned from the start. By default a sender of
	// datagrams then has two turns' super-packets in place, and any more are copied.
	firstShare = 8
	// connSends is one short of a power of two, to which providers round up
	// after adding a spare entry.
	connSends = 127

	// A device counts its send queue in its smallest entries. On mlx5 a request
	// with two parts takes up to entriesPerSend of them. Small limits are used
	// as reported.
	entriesPerSend = 4
	trustedSends   = 2048
	// A message of up to inlineLen travels in its request, which spares the adapter
	// a read across the bus. That is room for a TCP acknowledgement or a ping over
	// IPv6, and keeps a datagram within entriesPerSend.
	inlineLen = 128

	// Without an SRQ, each accepted connection has a ring.
	maxConnRings = 128
	connReceives = 8

	grhLen          = 40
	datagramRecvLen = 4096 + 64
	connRecvLen     = 64 << 10

	// queueOverhead allows for what a provider pins for the queues themselves.
	queueOverhead = 2 << 20
)

// sizes are an endpoint's queue lengths, fitted to a device. A completion queue
// has room for every request that can be outstanding, so it cannot overrun.
type sizes struct {
	slots            slab.Config
	sends            int // on all queue pairs together
	connSends        int
	sendCQ, recvCQ   int
	datagramReceives int
	sharedReceives   int // 0 without an SRQ
	connReceives     int // 0 with one
	connRings        int
}

func fit(c verbs.Config, limits ibv.DeviceAttr) (sizes, error) {
	maxWR, maxCQE := int(limits.MaxQPWR), int(limits.MaxCQE)
	if limits.MaxSGE < 2 || maxWR < 128 || maxCQE < 256 {
		return sizes{}, errors.New("the device's queues are too small for IPoIB")
	}
	if c.SendQueue < 0 || c.RecvQueue < 0 {
		return sizes{}, errors.New("a queue length cannot be negative")
	}
	// Resetting the UD queue pair may leave its old completions behind, so its
	// requests count twice.
	var s sizes
	maxSends := max(maxWR/entriesPerSend, min(maxWR, trustedSends))
	room := min(maxSends, maxCQE/2) - reserveSlots - controlSlots
	large := min(cmp.Or(c.SendQueue, api.DefaultSendQueue), room/datagramsPerMessage)
	s.slots = slab.Config{Large: large, Small: large * datagramsPerMessage, Reserve: reserveSlots, Control: controlSlots}
	s.slots.Later = large - max(large/firstShare, 1)
	s.sends = s.slots.Small + reserveSlots + controlSlots
	s.connSends = min(max(connSends, large/2), maxSends)
	s.sendCQ = 2 * s.sends

	receives := min(cmp.Or(c.RecvQueue, api.DefaultRecvQueue), maxCQE/2)
	s.datagramReceives = min(max(receives*datagramsPerReceive, minDatagramReceives), maxWR, maxCQE/4)
	if limits.MaxSRQ > 0 && limits.MaxSRQWR > 0 {
		s.sharedReceives = min(receives, int(limits.MaxSRQWR))
	} else {
		s.connReceives = min(receives, connReceives)
		s.connRings = min(maxConnRings, maxCQE/2/s.connReceives)
	}
	s.recvCQ = 2*s.datagramReceives + s.sharedReceives + s.connRings*s.connReceives
	return s, nil
}

// locked returns how much memory is pinned with so many connections' rings.
func (s sizes) locked(rings int) int {
	return (s.slots.Large+s.slots.Reserve+1)*slab.LargeLen + s.sends*slab.SmallLen +
		s.datagramReceives*datagramRecvLen + (s.sharedReceives+rings*s.connReceives)*connRecvLen + queueOverhead
}
