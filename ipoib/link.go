package ipoib

import (
	"fmt"
	"slices"
	"time"

	host "ipoibd/internal/host/netdev"
	"ipoibd/internal/verbs"
	"ipoibd/internal/when"
	"ipoibd/internal/wire"
)

// portRecheck paces the reading of a port that cannot be used. Most of its steps
// toward active raise no event.
const portRecheck = time.Second

// linkState follows the fabric: the port, then the broadcast group.
type linkState struct {
	port       verbs.PortInfo
	wantedPKey wire.PKey // zero for the port's first
	pkey       wire.PKey // as the port holds it
	// portWait says what the port lacks, and is empty when it can be used.
	portWait  string
	recheckAt time.Time

	carrier bool // the broadcast group is joined
	up      bool // and the host has the device up
	self    wire.Station

	lastHello, helloAt time.Time
	// sibling says that another interface has been heard on our port.
	sibling        bool
	sharingChecked time.Time
}

// checkPort reads the port, and starts, refreshes or stops the link to suit.
func (e *engine) checkPort(now time.Time) error {
	l := &e.link
	l.recheckAt = time.Time{}
	if e.closing.phase >= leaving {
		return nil
	}
	info, err := e.port.Info()
	if err != nil {
		return err
	}
	before, pkeyBefore := l.port, l.pkey
	l.port = info
	var member bool
	l.pkey, member = choosePKey(info.PKeys, l.wantedPKey)
	l.portWait = portWait(&info, l.pkey, member)

	moved := info.LID != before.LID || info.GID != before.GID || info.MTU != before.MTU || l.pkey != pkeyBefore
	if moved || l.portWait != "" {
		e.datagrams.Stop(false, now)
		e.followLink(now)
	}
	shared := e.informSubnet()
	e.connections.SetPort(info, l.pkey)
	if l.portWait != "" {
		l.recheckAt = now.Add(portRecheck)
		return nil
	}
	e.datagrams.Join(l.pkey, shared, now)
	e.peers.RefreshPaths(now)
	e.republishATS(now)
	return nil
}

// choosePKey finds a partition in a port's table, with full membership if it has that.
func choosePKey(table []wire.PKey, wanted wire.PKey) (pkey wire.PKey, member bool) {
	if wanted == 0 {
		wanted = wire.DefaultPKey
		if len(table) > 0 && table[0].IsValid() {
			wanted = table[0]
		}
	}
	full := wanted.Full()
	if table == nil || slices.Contains(table, full) {
		return full, true
	}
	if n := slices.IndexFunc(table, func(p wire.PKey) bool { return p.Full() == full }); n >= 0 {
		return table[n], true
	}
	return full, false
}

func portWait(p *verbs.PortInfo, pkey wire.PKey, member bool) string {
	name := fmt.Sprintf("%s:%d", p.Device, p.Number)
	active := p.State == verbs.PortActive || p.State == verbs.PortActiveDefer
	switch {
	case p.Embedded && !active:
		return fmt.Sprintf("the underlay %s: it must be up, with a carrier and the address %s", p.Device, p.GID.Addr())
	case p.Phys == verbs.PhysDisabled && !active && p.LinkLayer == verbs.InfiniBand:
		return fmt.Sprintf("the cable: port %s is disabled; enable it with ibportstate", name)
	case p.State == verbs.PortDown:
		return fmt.Sprintf("the cable: port %s has no physical link", name)
	case !active:
		return fmt.Sprintf("a subnet manager: port %s has a link but is not active; start one, such as opensm", name)
	case p.GID == wire.GID{}:
		return fmt.Sprintf("a RoCE v2 GID: give the Ethernet device of %s an IP address", name)
	case !member:
		return fmt.Sprintf("P_Key %v: port %s is not in that partition; add it at the subnet manager", pkey, name)
	}
	return ""
}

// waiting says what keeps the link from carrying traffic, if anything.
func (e *engine) waiting() string {
	switch l := &e.link; {
	case l.up:
		return ""
	case l.portWait != "":
		return l.portWait
	case l.carrier:
		return fmt.Sprintf("the device to be set up: run `ip link set %s up`", e.name)
	case e.datagrams.Err() != nil:
		return fmt.Sprintf("the broadcast group %v: %v", wire.BroadcastMGID(l.pkey), e.datagrams.Err())
	default:
		return fmt.Sprintf("the broadcast group %v: the subnet manager has not answered yet", wire.BroadcastMGID(l.pkey))
	}
}

// waitingToStart is waiting, and also what would make a first packet fail.
func (e *engine) waitingToStart() string {
	if !e.link.up {
		return e.waiting()
	}
	if e.datagrams.Joining() {
		return "the host's multicast groups to be joined"
	}
	for _, a := range e.host.addresses {
		if ip := a.Prefix.Addr(); ip != e.host.linkLocal && e.neighbours.Claiming(ip) {
			return fmt.Sprintf("duplicate address detection of %v", ip)
		}
	}
	return ""
}

// followLink makes the carrier, and all above the datagram link, follow it.
func (e *engine) followLink(now time.Time) {
	l := &e.link
	if when.Due(l.recheckAt, now) {
		e.die(e.checkPort(now))
	}
	carrier := e.datagrams.Ready()
	up := carrier && e.host.up
	changed := carrier && e.updateSelf()
	if changed {
		e.applyMTU()
	}
	if carrier != l.carrier {
		l.carrier = carrier
		e.die(e.tun.SetCarrier(carrier))
	}
	switch {
	case up && !l.up:
		e.linkUp(now)
	case !up && l.up:
		e.linkDown(now)
	case up && changed:
		e.announce(now)
	case up && when.Due(l.helloAt, now):
		e.sayHello(now)
	}
}

func (e *engine) linkUp(now time.Time) {
	l := &e.link
	e.log.Info("link is up", "address", l.self.Address, "mtu", e.host.mtu, "mode", e.settings.Mode)
	l.up = true
	e.connections.RepeatFarewells(now)
	e.addLinkLocal()
	e.followHost(host.ChangedAddresses|host.ChangedGroups, now)
	e.sayHello(now)
}

func (e *engine) linkDown(now time.Time) {
	e.link.up, e.link.helloAt = false, time.Time{}
	if e.closing.phase == running {
		e.log.Warn("link is down", "waiting", e.waiting())
	}
	e.neighbours.Clear(now)
	e.peers.Clear(now)
	e.connections.DropAccepted(now)
	if e.link.carrier {
		e.datagrams.Listen(nil, now)
	}
}

// updateSelf renews what we say of ourselves, and reports whether that changed.
func (e *engine) updateSelf() bool {
	self := wire.Station{
		Address: e.linkAddress(),
		Traits:  wire.Traits{Version: wire.Version, Accepts: e.settings.AcceptConnections, MTU: e.datagramMTU()},
	}
	if self == e.link.self {
		return false
	}
	e.link.self, e.peers.Self, e.neighbours.Self = self, self, self
	return true
}

func (e *engine) linkAddress() wire.Address {
	a := wire.Address{ID: wire.ID{GID: e.link.port.GID, QPN: e.endpoint.QPN()}}
	// A Linux peer that sees this flag never falls back to UD.
	if e.ownsQP1 && e.settings.AcceptConnections {
		a.Flags = wire.FlagRC
	}
	return a
}

// datagramMTU is the broadcast group's, or until that is known the likely one.
func (e *engine) datagramMTU() int {
	const usualGroupMTU = 2048
	switch {
	case e.datagrams.Ready():
		return e.datagrams.MTU()
	case e.link.self.MTU != 0:
		return e.link.self.MTU
	case e.link.port.LinkLayer == verbs.Ethernet && e.link.port.MTU != 0:
		return e.link.port.MTU - wire.HeaderLen
	}
	return usualGroupMTU - wire.HeaderLen
}

func (e *engine) announce(now time.Time) {
	e.sayHello(now)
	e.neighbours.Announce(now)
}
