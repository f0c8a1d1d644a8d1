// Package ibverbs is the adapter for real InfiniBand and RoCE devices. Messages
// go through libibverbs, which is loaded only when a device is opened.
// Management datagrams and the kernel's connection manager are reached through
// their device files.
package ibverbs

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"ipoibd/internal/verbs"
	"ipoibd/internal/verbs/ibverbs/ibv"
	"ipoibd/internal/wire"
)

const (
	// routedHops is the hop limit on RoCE where a path gives none.
	routedHops = 64
	// lastKnownRate is the code of 600 Gb/s. Drivers refuse codes newer than
	// they are, so a faster path gets the port's own rate.
	lastKnownRate = 22
)

type port struct {
	name     string
	number   int
	device   *ibv.Device
	limits   ibv.DeviceAttr
	endpoint *endpoint

	// As of the last refresh.
	stale    bool // an event has come since
	attr     ibv.PortAttr
	gid      GIDReport
	pkeys    []wire.PKey // by index
	ethernet ethernet
}

// Open opens the port that device names: NAME, NAME:PORT or a port GUID. With
// "" it takes the first port, an active one if there is any.
func Open(device string) (verbs.Port, error) {
	p, err := open(device)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// OpenWithoutSRQ is Open, but treats the device as one that has no shared
// receive queues. It lets tests reach that fall-back on any device.
func OpenWithoutSRQ(device string) (verbs.Port, error) {
	p, err := open(device)
	if err != nil {
		return nil, err
	}
	p.limits.MaxSRQ = 0
	return p, nil
}

func open(want string) (*port, error) {
	devices, err := readDevices()
	if err != nil {
		return nil, err
	}
	c, err := choose(devices, want)
	if err != nil {
		return nil, err
	}
	p := &port{name: c.device.Name, number: c.port.Number}
	if p.device, err = openDevice(p.name); err != nil {
		return nil, err
	}
	if p.limits, err = p.device.Limits(); err == nil {
		err = p.refresh()
	}
	if err != nil {
		_ = p.Close()
		return nil, fmt.Errorf("cannot open %s: %w", p, err)
	}
	return p, nil
}

func (p *port) String() string { return fmt.Sprintf("%s:%d", p.name, p.number) }

func (p *port) isRoCE() bool { return p.attr.LinkLayer == ibv.LinkLayerEthernet }

// refresh reads the port's state. Its tables take hundreds of reads, some of them
// firmware commands, so they are left alone while events would tell of a change.
func (p *port) refresh() error {
	if p.device == nil {
		return errClosed
	}
	attr, err := p.device.Port(p.number)
	if err != nil {
		return err
	}
	current := p.endpoint != nil && !p.stale && attr.State == p.attr.State && attr.LID == p.attr.LID
	if p.attr, p.stale = attr, false; !current {
		p.readTables()
	}
	if p.isRoCE() {
		p.ethernet = findEthernet(p.gid.Netdev)
		p.attr.ActiveMTU = p.ethernet.carried(attr.ActiveMTU)
	}
	return nil
}

func (p *port) readTables() {
	dir := portFolder(p.name, p.number)
	p.pkeys = readPKeys(dir)
	if gids := readGIDs(dir); p.isRoCE() {
		p.gid = chooseRoCEGID(gids, p.gid.GID)
	} else if len(gids) > 0 && gids[0].Index == 0 {
		p.gid = gids[0]
	}
}

// chooseRoCEGID picks a RoCE v2 entry: IPv4 before IPv6, and a link-local
// address last. It keeps the present one unless another is of a better kind.
func chooseRoCEGID(gids []GIDReport, present wire.GID) GIDReport {
	var best GIDReport
	bestRank := 0
	for _, entry := range gids {
		rank := 1
		if addr := entry.GID.Addr(); addr.Is4() {
			rank = 3
		} else if !addr.IsLinkLocalUnicast() {
			rank = 2
		}
		if entry.Type == "RoCE v2" && (rank > bestRank || rank == bestRank && entry.GID == present) {
			best, bestRank = entry, rank
		}
	}
	return best
}

// Info reports a zero GID for a RoCE port whose Ethernet device has no address.
func (p *port) Info() (verbs.PortInfo, error) {
	if err := p.refresh(); errors.Is(err, unix.ENODEV) {
		return verbs.PortInfo{}, fmt.Errorf("%s was removed; %s", p, startAgain)
	} else if err != nil {
		return verbs.PortInfo{}, fmt.Errorf("cannot query %s: %w", p, err)
	}
	info := verbs.PortInfo{
		Device:   p.name,
		Number:   p.number,
		State:    verbs.PortState(p.attr.State),
		Phys:     verbs.PhysState(p.attr.PhysState),
		MTU:      mtuBytes(p.attr.ActiveMTU),
		NodeGUID: devicesFolder().sub(p.name).guid("node_guid"),
		GID:      p.gid.GID,
		PKeys:    validPKeys(p.pkeys),
	}
	dir := portFolder(p.name, p.number)
	info.PortGUID = portGUID(dir)
	if p.isRoCE() {
		info.LinkLayer = verbs.Ethernet
		if info.PortGUID == 0 {
			info.PortGUID = info.NodeGUID
		}
		return info, nil
	}
	info.LinkLayer = verbs.InfiniBand
	info.LID, info.SMLID, info.SMSL = wire.LID(p.attr.LID), wire.LID(p.attr.SMLID), p.attr.SMSL
	info.RateMbps, _, _ = parseRate(dir.text("rate"))
	info.KernelIPoIB = hasKernelIPoIB(p.name, info.PortGUID)
	return info, nil
}

func (p *port) Close() error {
	if p.device == nil {
		return nil
	}
	var err error
	if p.endpoint != nil {
		err = p.endpoint.Close()
	}
	err = errors.Join(err, p.device.Close())
	p.device = nil
	return err
}

// pkeyIndex finds a partition in the port's table, as a full member if it can.
func (p *port) pkeyIndex(pkey wire.PKey) (uint16, error) {
	index := slices.Index(p.pkeys, pkey.Full())
	if index < 0 {
		index = slices.IndexFunc(p.pkeys, func(k wire.PKey) bool { return k.Full() == pkey.Full() })
	}
	switch {
	case index >= 0 && pkey.IsValid():
		return uint16(index), nil
	case p.isRoCE():
		return 0, fmt.Errorf("%s is a RoCE port and has no partition %s; use a VLAN instead", p, pkey.Full())
	}
	return 0, fmt.Errorf("%s is not in partition %s; add it to the subnet manager's partitions", p, pkey.Full())
}

// addressAttr turns a path into what the adapter needs to follow it.
func (p *port) addressAttr(path verbs.Path) ibv.AddressAttr {
	a := ibv.AddressAttr{SL: path.SL, Port: uint8(p.number)}
	if path.Rate <= lastKnownRate {
		a.Rate = path.Rate
	}
	if !p.isRoCE() {
		a.DLID = uint16(path.DLID)
		a.PathBits = uint8(path.SLID) & (1<<p.attr.LMC - 1)
	}
	// Virtual functions share a LID, and so demand a GRH on everything.
	a.Global = p.isRoCE() || path.HopLimit > 0 || path.DGID.IsMulticast() || p.attr.Flags&ibv.PortGRHRequired != 0
	if a.Global {
		a.DGID, a.SGIDIndex = path.DGID, uint8(p.gid.Index)
		a.FlowLabel, a.TrafficClass, a.HopLimit = path.FlowLabel, path.TrafficClass, path.HopLimit
		if p.isRoCE() && a.HopLimit == 0 {
			a.HopLimit = routedHops
		}
	}
	return a
}

// mtuBytes decodes an MTU. A port that is down may report none.
func mtuBytes(code uint32) int { return 128 << min(max(code, ibv.MTU256), ibv.MTU4096) }

func mtuCode(bytes int) (uint32, error) {
	code := uint32(bits.Len(uint(bytes >> 8)))
	if mtuBytes(code) != bytes {
		return 0, fmt.Errorf("%d is not an InfiniBand MTU", bytes)
	}
	return code, nil
}
