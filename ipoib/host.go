package ipoib

import (
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"
	"time"

	host "ipoibd/internal/host/netdev"
	"ipoibd/internal/neigh"
	"ipoibd/internal/packet"
	"ipoibd/internal/wire"
)

// hostState is what the host wants of the device.
type hostState struct {
	up        bool
	mtu       int // as we last set or saw it
	addresses []neigh.Own
	groups    []netip.Addr
	// groupsInDoubt says that the host has sent a membership report.
	groupsInDoubt bool
	hopsExpireAt  time.Time

	linkLocal netip.Addr // the one that we added
	// collisions counts the link-local addresses that another interface had.
	collisions int
}

// prepareDevice sets the device up, with its first addresses.
func (e *engine) prepareDevice(c *Config) error {
	e.host.mtu = max(e.datagramMTU(), packet.MinIPv6MTU)
	if err := e.kernel.Prepare(e.host.mtu); err != nil {
		return err
	}
	for _, prefix := range c.Addresses {
		if ceiling := c.Settings.MTU; prefix.Addr().Is6() && ceiling != 0 && ceiling < packet.MinIPv6MTU {
			return fmt.Errorf("address %v needs an MTU of at least %d: raise the MTU of %d", prefix, packet.MinIPv6MTU, ceiling)
		}
		if err := e.kernel.AddAddress(prefix); err != nil {
			return err
		}
	}
	return nil
}

// followHost rereads what has changed.
func (e *engine) followHost(changes host.Changes, now time.Time) {
	var err error
	if changes&host.ChangedLink != 0 {
		err = e.readDevice(now)
	}
	if err == nil && changes&host.ChangedAddresses != 0 {
		err = e.readAddresses(now)
	}
	// The kernel may have dropped IPv6 and taken it up again before we looked.
	if err == nil && changes&host.ChangedLink != 0 && !e.neighbours.IsOwn(e.host.linkLocal) {
		e.addLinkLocal()
	}
	if err == nil && changes&(host.ChangedAddresses|host.ChangedGroups) != 0 {
		err = e.readGroups(now)
	}
	e.hostFailed(err)
}

// hostFailed ends the interface if its device is gone. After any other failure
// the kernel's next news brings another try.
func (e *engine) hostFailed(err error) {
	if errors.Is(err, host.ErrGone) {
		e.die(fmt.Errorf("%s: %w", e.name, err))
	} else if err != nil {
		e.log.Warn("netlink request failed", "error", err)
	}
}

func (e *engine) readDevice(now time.Time) error {
	state, err := e.kernel.State()
	if err != nil {
		return err
	}
	e.host.up = state.Up
	if state.MTU != e.host.mtu {
		// Not our doing, so it is the operator's ceiling.
		e.host.mtu, e.settings.MTU = state.MTU, min(state.MTU, wire.ConnectedMTU)
		if limit := e.maxMTU(); state.MTU > limit {
			e.log.Warn("MTU is above what the mode allows; using the limit", "mtu", state.MTU, "mode", e.settings.Mode, "limit", limit)
		}
		e.applyMTU()
	}
	e.followLink(now)
	return nil
}

func (e *engine) readAddresses(now time.Time) error {
	addresses, err := e.kernel.Addresses()
	if err != nil {
		return err
	}
	e.host.addresses = e.host.addresses[:0]
	for _, a := range addresses {
		e.host.addresses = append(e.host.addresses, neigh.Own(a))
	}
	if e.link.up {
		e.neighbours.SetAddresses(e.host.addresses, now)
	}
	e.ats.dueAt = now
	return nil
}

func (e *engine) readGroups(now time.Time) error {
	e.host.groupsInDoubt = false
	groups, err := e.kernel.Groups()
	if err != nil {
		return err
	}
	e.host.groups = groups
	e.neighbours.Router = slices.Contains(groups, wire.AllRouters)
	e.listen(now)
	return nil
}

// listen joins the host's groups, and the solicited-node groups that the kernel
// skips on a TUN device.
func (e *engine) listen(now time.Time) {
	if !e.link.up {
		return
	}
	var groups []netip.Addr
	for _, a := range e.host.addresses {
		if ip := a.Prefix.Addr(); ip.Is6() {
			groups = append(groups, wire.SolicitedNode(ip))
		}
	}
	e.datagrams.Listen(append(groups, e.host.groups...), now)
}

// addLinkLocal gives the device the address that a kernel interface would make
// for itself at this point.
func (e *engine) addLinkLocal() {
	if !e.link.up || e.host.mtu < packet.MinIPv6MTU {
		return
	}
	const bits = 64
	ip := wire.LinkLocal(e.interfaceID())
	if old := e.host.linkLocal; old.IsValid() && old != ip {
		_ = e.kernel.RemoveAddress(netip.PrefixFrom(old, bits)) // the operator may have been first
	}
	e.host.linkLocal = ip
	if err := e.kernel.AddAddress(netip.PrefixFrom(ip, bits)); !errors.Is(err, host.ErrNoIPv6) {
		e.hostFailed(err)
	}
}

// interfaceID is the port's GUID, unless another interface on the port has the
// better right to that.
func (e *engine) interfaceID() wire.GUID {
	guid := e.link.port.PortGUID
	if !e.link.port.KernelIPoIB && e.host.collisions == 0 {
		return guid
	}
	hash := fnv.New64a()
	fmt.Fprint(hash, guid, e.name)
	if e.host.collisions > 0 {
		fmt.Fprint(hash, e.endpoint.QPN(), e.host.collisions)
	}
	return wire.GUID(hash.Sum64())
}

// replaceLinkLocal picks another address if duplicate address detection found
// ours taken, as it does when two containers share a port.
func (e *engine) replaceLinkLocal() {
	const maxCollisions = 3
	if e.host.collisions < maxCollisions && e.neighbours.Yielded(e.host.linkLocal) {
		e.host.collisions++
		e.addLinkLocal()
	}
}
