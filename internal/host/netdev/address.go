package netdev

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/packet"
)

// ErrNoIPv6 means that the host, or this link, has IPv6 turned off.
var ErrNoIPv6 = errors.New("IPv6 is off")

// Address is one of the host's addresses on the link.
type Address struct {
	Prefix netip.Prefix
	NoDAD  bool // the operator waived duplicate address detection
}

// Addresses lists the link's addresses in the kernel's order: IPv4 first, and
// primary ones before secondary.
func (l *Link) Addresses() ([]Address, error) {
	listed, err := l.listAddresses(netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	var addresses []Address
	for _, a := range listed {
		if a.IPNet == nil {
			continue
		}
		if ip, ok := netip.AddrFromSlice(a.IP); ok {
			bits, _ := a.Mask.Size()
			addresses = append(addresses, Address{netip.PrefixFrom(ip, bits), a.Flags&unix.IFA_F_NODAD != 0})
		}
	}
	return addresses, nil
}

func (l *Link) listAddresses(family int) ([]netlink.Addr, error) {
	listed, err := dump(func() ([]netlink.Addr, error) { return l.kernel.AddrList(l.device, family) })
	return listed, failure("listing addresses", err)
}

// AddAddress gives the link an address unless it has it. An IPv4 address gets
// its subnet's broadcast address, and an IPv6 link-local one replaces any that
// the kernel made up.
func (l *Link) AddAddress(prefix netip.Prefix) error {
	address, err := toNetlink(prefix)
	if err != nil {
		return err
	}
	err = l.kernel.AddrAdd(l.device, address)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		if prefix.Addr().Is6() {
			err = l.explainIPv6(err)
		}
		return failure("adding "+prefix.String(), err)
	}
	if prefix.Addr().Is6() && prefix.Addr().IsLinkLocalUnicast() {
		return l.removeAutomaticLinkLocal()
	}
	return nil
}

func (l *Link) explainIPv6(err error) error {
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("%w in this kernel; boot without ipv6.disable=1, or use IPv4", ErrNoIPv6)
	}
	state, stateErr := l.State()
	switch {
	case stateErr != nil:
		return err
	case state.MTU < packet.MinIPv6MTU:
		return fmt.Errorf("%w at an MTU of %d; raise it to %d", ErrNoIPv6, state.MTU, packet.MinIPv6MTU)
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("%w on %s; set the sysctl net.ipv6.conf.default.disable_ipv6 to 0", ErrNoIPv6, state.Name)
	}
	return err
}

// removeAutomaticLinkLocal repairs what follows a spell at an MTU below IPv6's
// least: the kernel forgets the link's IPv6 settings and makes up an address.
func (l *Link) removeAutomaticLinkLocal() error {
	listed, err := l.listAddresses(netlink.FAMILY_V6)
	if err != nil {
		return err
	}
	for _, a := range listed {
		if a.Scope != unix.RT_SCOPE_LINK || a.Flags&unix.IFA_F_STABLE_PRIVACY == 0 {
			continue
		}
		if err := l.stopAutomaticLinkLocal(); err != nil {
			return err
		}
		if err := l.remove(&netlink.Addr{IPNet: a.IPNet}); err != nil {
			return err
		}
	}
	return nil
}

// RemoveAddress takes an address from the link if it has it.
func (l *Link) RemoveAddress(prefix netip.Prefix) error {
	address, err := toNetlink(prefix)
	if err != nil {
		return err
	}
	return l.remove(address)
}

func (l *Link) remove(address *netlink.Addr) error {
	err := l.kernel.AddrDel(l.device, address)
	if errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil // no such address, or no IPv6 at all
	}
	return failure("removing "+address.IPNet.String(), err)
}

func toNetlink(prefix netip.Prefix) (*netlink.Addr, error) {
	ip := prefix.Addr()
	if !prefix.IsValid() || ip.Is4In6() || ip.IsUnspecified() || ip.IsMulticast() {
		return nil, fmt.Errorf("%v cannot be an interface's address; give one such as 10.0.0.1/24", prefix)
	}
	return &netlink.Addr{IPNet: &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(prefix.Bits(), ip.BitLen())}}, nil
}
