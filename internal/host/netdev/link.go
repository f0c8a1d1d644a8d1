package netdev

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// The names that Link's callers use.
type (
	State   = host.State
	Address = host.Address
	HopKind = host.HopKind
)

const (
	NoHop     = host.NoHop
	Unicast   = host.Unicast
	Broadcast = host.Broadcast
)

var (
	ErrGone   = host.ErrGone
	ErrNoIPv6 = host.ErrNoIPv6
)

// Link is the kernel's view of one interface. It is for one goroutine.
type Link struct {
	configurer

	news    *nl.NetlinkSocket
	newsBuf []byte

	groupFiles groupFiles
	routes     router
	hops       hopCache
}

// Open finds a link in the calling thread's network namespace. The result keeps
// to that namespace on any thread.
func Open(name string) (*Link, error) {
	l := new(Link)
	err := l.subscribe()
	if err == nil {
		err = l.open(name)
	}
	if err == nil {
		err = l.groupFiles.open()
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("cannot watch %s: %w", name, err)
	}
	l.routes = router{kernel: l.kernel, index: l.index}
	return l, nil
}

// Close stops watching the link, and leaves it as it is.
func (l *Link) Close() error {
	l.close()
	if l.news != nil {
		l.news.Close()
	}
	l.groupFiles.close()
	return nil
}

// Groups lists the link's multicast groups.
func (l *Link) Groups() ([]netip.Addr, error) { return l.groupFiles.list(l.index) }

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
			addresses = append(addresses, Address{Prefix: netip.PrefixFrom(ip, bits), NoDAD: a.Flags&unix.IFA_F_NODAD != 0})
		}
	}
	return addresses, nil
}
