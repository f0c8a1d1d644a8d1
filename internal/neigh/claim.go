package neigh

import (
	"net/netip"
	"time"

	"ipoibd/internal/stats"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

// Own is one of the interface's addresses.
type Own struct {
	Prefix netip.Prefix
	NoDAD  bool
}

// standing is how far an address is ours.
type standing uint8

const (
	// tentative: IPv6 duplicate address detection is under way. The kernel uses
	// the address already, so we answer for it, but override nobody (RFC 4429).
	tentative standing = iota
	held
	// yielded: another host had the IPv6 address first. We keep silent about it.
	yielded
)

// claim is our hold on one address: the probes that look for a rival, then the
// announcements that move the neighbours' entries over to us.
type claim struct {
	Own
	standing      standing
	probes        int // still to send
	announcements int // still to send
	contested     bool
	rival         wire.Address
	timer         when.Timer[*claim]
}

const (
	// The whole of duplicate address detection takes two such waits. RFC 4862's
	// second would keep a moved address unreachable for too long.
	dadWait = 125 * time.Millisecond
	// A rival may be about to let go, as in a fail-over, so we keep looking.
	recheckWait   = time.Second
	probeCount    = 2
	announceCount = 3
	announceWait  = 200 * time.Millisecond // times the number already sent
)

// SetAddresses says which addresses are ours, and claims the new ones.
func (t *Table) SetAddresses(addresses []Own, now time.Time) {
	before := t.claims
	t.claims, t.claimOrder = make(map[netip.Addr]*claim, len(addresses)), nil
	for _, own := range addresses {
		ip := own.Prefix.Addr()
		if t.claims[ip] != nil {
			continue
		}
		c := before[ip]
		delete(before, ip)
		if c == nil {
			c = &claim{standing: held, probes: 1, announcements: announceCount}
			if ip.Is6() && own.NoDAD {
				c.probes = 0
			} else if ip.Is6() {
				c.standing, c.probes = tentative, probeCount
			}
			t.claimTimers.Set(&c.timer, c, now)
		}
		c.Own = own
		t.claims[ip], t.claimOrder = c, append(t.claimOrder, c)
	}
	for _, c := range before {
		t.claimTimers.Stop(&c.timer)
	}
}

// Announce tells the link again where our addresses are.
func (t *Table) Announce(now time.Time) {
	for _, c := range t.claimOrder {
		if c.standing == held {
			c.announcements = announceCount
			t.claimTimers.Set(&c.timer, c, now)
		}
	}
}

// IsOwn reports whether ip is one of our addresses.
func (t *Table) IsOwn(ip netip.Addr) bool { return t.claims[ip] != nil }

// Claiming reports whether the link has yet to hear that ip is ours.
func (t *Table) Claiming(ip netip.Addr) bool {
	c := t.claims[ip]
	return c != nil && c.standing != yielded && c.announcements == announceCount
}

// Rival reports whether another host claims our address ip, and its link address
// if it gave one.
func (t *Table) Rival(ip netip.Addr) (rival wire.Address, contested bool) {
	if c := t.claims[ip]; c != nil && c.contested {
		return c.rival, true
	}
	return rival, false
}

// Yielded reports whether duplicate address detection has failed for ip.
func (t *Table) Yielded(ip netip.Addr) bool {
	c := t.claims[ip]
	return c != nil && c.standing == yielded
}

// Many addresses are claimed in bursts that an adapter's control slots can take.
const (
	claimBurst = 16
	claimPause = 2 * time.Millisecond
)

func (t *Table) nextClaim() time.Time {
	next := t.claimTimers.Next()
	if when.Due(next, t.claimsPausedUntil) {
		return t.claimsPausedUntil
	}
	return next
}

func (t *Table) advanceClaims(now time.Time) {
	if now.Before(t.claimsPausedUntil) {
		return
	}
	for range claimBurst {
		c, due := t.claimTimers.Pop(now)
		if !due {
			return
		}
		t.advanceClaim(c, now)
	}
	t.claimsPausedUntil = now.Add(claimPause)
}

func (t *Table) advanceClaim(c *claim, now time.Time) {
	ip := c.Prefix.Addr()
	var wait time.Duration
	switch {
	case c.probes > 0:
		c.probes--
		t.probe(ip, now)
		if c.contested {
			wait = when.Backoff(0, recheckWait, recheckWait, t.Rand)
		} else if c.standing == tentative {
			wait = dadWait
		}
	case c.contested:
		t.Log.Info("address is no longer duplicated", "ip", ip)
		c.contested, c.announcements = false, announceCount
		c.standing = held
	case c.announcements > 0:
		c.standing = held
		c.announcements--
		t.advertise(c, now)
		wait = announceWait * time.Duration(announceCount-c.announcements)
	default:
		return
	}
	t.claimTimers.Set(&c.timer, c, now.Add(wait))
}

// contest notes that another host claims c's address.
func (t *Table) contest(c *claim, rival wire.Address, now time.Time) {
	if c.standing == tentative {
		c.standing = yielded
	}
	c.probes = probeCount
	if rival != (wire.Address{}) || !c.contested {
		c.rival = rival
	}
	if c.contested {
		return
	}
	c.contested = true
	t.Stats.Add(stats.DuplicateAddresses, 1)
	message := "duplicate address: another host has it too; remove it from one of them"
	if rival.GID == t.Self.GID {
		message = "duplicate address: another interface on this port answers for it; if that is the kernel's, set its arp_ignore to 1"
	}
	t.Log.Warn(message, "ip", c.Prefix.Addr(), "other", rival)
	t.claimTimers.Set(&c.timer, c, now.Add(when.Backoff(0, dadWait, dadWait, t.Rand)))
}

// probe asks who has ip without saying that we do (RFC 5227, RFC 4862).
func (t *Table) probe(ip netip.Addr, now time.Time) {
	if ip.Is4() {
		t.sendARP(wire.ARP{SenderIP: netip.IPv4Unspecified(), TargetIP: ip}, nil, now)
		return
	}
	t.sendND(wire.ND{Type: wire.NeighbourSolicitation, Src: netip.IPv6Unspecified(), Dst: wire.SolicitedNode(ip), Target: ip}, nil, now)
}

func (t *Table) advertise(c *claim, now time.Time) {
	ip := c.Prefix.Addr()
	if ip.Is4() {
		t.sendARP(wire.ARP{SenderIP: ip, TargetIP: ip}, nil, now)
		return
	}
	t.sendND(wire.ND{Type: wire.NeighbourAdvertisement, Src: ip, Dst: wire.AllNodes, Target: ip, Router: t.Router, Override: true}, nil, now)
}

// sourceFor picks the address to ask for target from: the waiting packet's if
// that is ours, so that the neighbour need not ask back; else one on target's
// subnet; else any of its family.
func (t *Table) sourceFor(target, preferred netip.Addr) netip.Addr {
	usable := func(c *claim) bool {
		return c != nil && c.standing != yielded && c.Prefix.Addr().Is4() == target.Is4()
	}
	if usable(t.claims[preferred]) {
		return preferred
	}
	source := netip.IPv6Unspecified()
	if target.Is4() {
		source = netip.IPv4Unspecified()
	}
	for _, c := range t.claimOrder {
		if usable(c) && c.Prefix.Contains(target) {
			return c.Prefix.Addr()
		} else if usable(c) && source.IsUnspecified() {
			source = c.Prefix.Addr()
		}
	}
	return source
}
