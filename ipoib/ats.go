package ipoib

import (
	"net/netip"
	"slices"
	"time"

	"ipoibd/internal/subnet"
	"ipoibd/internal/when"
)

const atsRetry = 5 * time.Second

// atsState keeps the subnet administrator's service records in step with the
// interface's addresses.
type atsState struct {
	slots []netip.Addr // what each service ID holds; invalid where nothing
	stale bool         // the administrator may have lost them
	dueAt time.Time
}

func (e *engine) republishATS(now time.Time) { e.ats.stale, e.ats.dueAt = true, now }

func (e *engine) advanceATS(now time.Time) {
	if !when.Due(e.ats.dueAt, now) {
		return
	}
	e.ats.dueAt = time.Time{}
	if !e.link.carrier || e.closing.phase != running {
		return
	}
	var wanted []netip.Addr
	for _, a := range e.host.addresses {
		if ip := a.Prefix.Addr(); e.settings.PublishATS && !ip.IsLinkLocalUnicast() {
			wanted = append(wanted, ip)
		}
	}
	e.publishATS(wanted, now)
}

// publishATS leaves each address in the slot that it has.
func (e *engine) publishATS(wanted []netip.Addr, now time.Time) {
	a := &e.ats
	for slot, ip := range a.slots {
		if ip.IsValid() && !slices.Contains(wanted, ip) {
			e.sa.WithdrawAddress(slot, ip, now)
			a.slots[slot] = netip.Addr{}
		}
	}
	for _, ip := range wanted {
		slot := slices.Index(a.slots, ip)
		if slot >= 0 && !a.stale {
			continue
		}
		if slot < 0 {
			if slot = a.freeSlot(); slot < 0 {
				e.log.Warn("too many addresses for service records; not publishing", "ip", ip, "limit", subnet.AddressSlots)
				continue
			}
			a.slots[slot] = ip
		}
		e.sa.PublishAddress(slot, ip, now, func(err error, now time.Time) {
			if err != nil {
				e.log.Warn("publishing a service record failed", "ip", ip, "error", err)
				a.stale, a.dueAt = true, when.Earliest(a.dueAt, now.Add(atsRetry))
			}
		})
	}
	a.stale = false
}

func (a *atsState) freeSlot() int {
	if !slices.Contains(a.slots, netip.Addr{}) && len(a.slots) < subnet.AddressSlots {
		a.slots = append(a.slots, netip.Addr{})
	}
	return slices.Index(a.slots, netip.Addr{})
}
