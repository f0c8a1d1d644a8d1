package underlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// device is the network interface that holds the link's address.
type device struct {
	netlink *netlink.Handle
	index   int
	name    string
	addr    netip.Addr
}

// find chooses the interface and address that the underlay's name stands for.
func (d *device) find(underlay string) error {
	if addr, err := netip.ParseAddr(underlay); err == nil {
		return d.findAddress(addr)
	}
	link, err := d.netlink.LinkByName(underlay)
	if err != nil {
		return fmt.Errorf("underlay %q is neither an interface nor an IP address here; `ip -brief address` lists both", underlay)
	}
	addresses, err := d.addresses(link)
	if err != nil {
		return err
	}
	if len(addresses) == 0 {
		return fmt.Errorf("underlay %q has no IP address; give it one with `ip address add`, and set it up", underlay)
	}
	best := slices.MinFunc(addresses, func(a, b netlink.Addr) int { return rank(a) - rank(b) })
	d.index, d.name, d.addr = link.Attrs().Index, link.Attrs().Name, addrOf(best.IP)
	return nil
}

// rank orders an interface's addresses, the lowest being the best underlay.
func rank(a netlink.Addr) int {
	switch addr := addrOf(a.IP); {
	case addr.Is4():
		return 0
	case a.Flags&unix.IFA_F_DADFAILED != 0:
		return 4
	case addr.IsLinkLocalUnicast():
		return 3
	case a.Flags&(unix.IFA_F_TEMPORARY|unix.IFA_F_DEPRECATED) != 0:
		return 2
	}
	return 1
}

func (d *device) findAddress(addr netip.Addr) error {
	zone := addr.Zone()
	d.addr = addr.WithZone("").Unmap()
	addresses, err := d.addresses(nil)
	if err != nil {
		return err
	}
	for _, a := range addresses {
		if !d.isOurs(a) {
			continue
		}
		link, err := d.netlink.LinkByIndex(a.LinkIndex)
		if err == nil && (zone == "" || zone == link.Attrs().Name) {
			d.index, d.name = a.LinkIndex, link.Attrs().Name
			return nil
		}
	}
	return fmt.Errorf("no interface here has the underlay address %q; add it with `ip address add`, or choose one from `ip -brief address`", addr)
}

// findLoopback chooses lo, and sets it up as a new namespace needs.
func (d *device) findLoopback() error {
	link, err := d.netlink.LinkByName("lo")
	if err == nil && link.Attrs().Flags&net.FlagUp == 0 {
		err = d.netlink.LinkSetUp(link)
	}
	if err != nil {
		return fmt.Errorf("cannot set the loopback interface up: %w; run `ip link set lo up` as root, or name an underlay", err)
	}
	d.index, d.name = link.Attrs().Index, "lo"
	return nil
}

// isOurs reports whether a makes the link's address local. One address of
// 127/8 does that for its whole subnet.
func (d *device) isOurs(a netlink.Addr) bool {
	addr := addrOf(a.IP)
	return addr == d.addr || addr.IsLoopback() && prefixOf(a.IPNet).Contains(d.addr)
}

// addresses lists those of one interface, or with nil those of all.
func (d *device) addresses(link netlink.Link) ([]netlink.Addr, error) {
	for tries := 1; ; tries++ {
		list, err := d.netlink.AddrList(link, netlink.FAMILY_ALL)
		switch interrupted := errors.Is(err, netlink.ErrDumpInterrupted); {
		case err == nil, interrupted && tries == 10:
			return list, nil
		case !interrupted:
			return nil, fmt.Errorf("cannot list the underlay's addresses: %w", err)
		}
	}
}

func (d *device) state() (State, error) {
	link, err := d.netlink.LinkByIndex(d.index)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return State{}, fmt.Errorf("the underlay interface %q was deleted or moved to another namespace; restore it and start again", d.name)
	} else if err != nil {
		return State{}, fmt.Errorf("cannot read the underlay interface %q: %w", d.name, err)
	}
	addresses, err := d.addresses(link)
	if err != nil {
		return State{}, err
	}
	attrs := link.Attrs()
	s := State{Name: attrs.Name, Enabled: attrs.RawFlags&unix.IFF_UP != 0, MTU: attrs.MTU}
	for _, a := range addresses {
		if addrOf(a.IP).Is4() != d.addr.Is4() {
			continue
		}
		s.Subnets = append(s.Subnets, prefixOf(a.IPNet))
		if a.Peer != nil {
			s.Subnets = append(s.Subnets, prefixOf(a.Peer))
		}
		if d.isOurs(a) && a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0 {
			s.Usable = s.Enabled && attrs.RawFlags&unix.IFF_RUNNING != 0
		}
	}
	return s, nil
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func prefixOf(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(addrOf(n.IP), bits).Masked()
}
