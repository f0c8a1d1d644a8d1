// Package netdev asks the kernel what the host wants of an interface (its state,
// addresses, groups and next hops), and configures the kernel's side of it.
package netdev

import (
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	// queueLen is how many packets the TUN holds for us. It drops when full, so
	// it must outlast the times that the daemon is not scheduled.
	queueLen = 4096

	requestTimeout  = 2 * time.Second
	dumpAttempts    = 8
	addrGenModeNone = 1 // IN6_ADDR_GEN_MODE_NONE
)

// ErrGone means that the link was deleted or moved to another namespace.
var ErrGone = errors.New("the interface was deleted or moved to another network namespace")

// Link is the kernel's view of one interface. It is for one goroutine.
type Link struct {
	index  int
	device netlink.Link // names the link by index alone, so it survives a renaming
	kernel *netlink.Handle

	news    *nl.NetlinkSocket
	newsBuf []byte

	groupFiles groupFiles
	routes     router
	hops       hopCache
}

// State is what `ip link` shows of a link.
type State struct {
	Name       string
	Up         bool // set up by the operator, with or without a carrier
	MTU        int
	QueueDrops uint64 // packets that the kernel dropped on their way to us
}

// Open finds a link in the calling thread's network namespace. The result keeps
// to that namespace on any thread.
func Open(name string) (*Link, error) {
	l := new(Link)
	if err := l.open(name); err != nil {
		l.Close()
		return nil, fmt.Errorf("cannot watch %s: %w", name, err)
	}
	return l, nil
}

func (l *Link) open(name string) (err error) {
	if l.kernel, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return fmt.Errorf("opening a netlink socket: %w", err)
	}
	if err := l.kernel.SetSocketTimeout(requestTimeout); err != nil {
		return err
	}
	if err := l.subscribe(); err != nil {
		return fmt.Errorf("subscribing to netlink: %w", err)
	}
	found, err := l.kernel.LinkByName(name)
	if err != nil {
		return err
	}
	l.index = found.Attrs().Index
	l.device = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: l.index}}
	l.routes = router{kernel: l.kernel, index: l.index}
	return l.groupFiles.open()
}

// Close stops watching the link, and leaves it as it is.
func (l *Link) Close() error {
	if l.kernel != nil {
		l.kernel.Close()
	}
	if l.news != nil {
		l.news.Close()
	}
	l.groupFiles.close()
	return nil
}

// State reads the link's present state.
func (l *Link) State() (State, error) {
	found, err := l.kernel.LinkByIndex(l.index)
	if err != nil {
		return State{}, failure("reading the link's state", err)
	}
	a := found.Attrs()
	s := State{Name: a.Name, Up: a.RawFlags&unix.IFF_UP != 0, MTU: a.MTU}
	if a.Statistics != nil {
		s.QueueDrops = a.Statistics.TxDropped
	}
	return s, nil
}

// Prepare configures a new link and sets it up.
func (l *Link) Prepare(mtu int) error {
	// This comes before the MTU, which may be one that turns IPv6 off.
	if err := l.stopAutomaticLinkLocal(); err != nil {
		return err
	}
	if err := l.SetMTU(mtu); err != nil {
		return err
	}
	if err := l.kernel.LinkSetTxQLen(l.device, queueLen); err != nil {
		return failure("setting the queue length", err)
	}
	// The TUN has a queue of its own, so a qdisc before it only costs time. A
	// kernel built without traffic control refuses, and keeps its default.
	_ = l.kernel.QdiscReplace(&netlink.GenericQdisc{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: l.index, Parent: netlink.HANDLE_ROOT},
		QdiscType:  "noqueue",
	})
	return failure("setting the link up", l.kernel.LinkSetUp(l.device))
}

// stopAutomaticLinkLocal keeps the kernel from making up a link-local address.
// It then takes the interface ID for autoconfiguration from the one we add.
func (l *Link) stopAutomaticLinkLocal() error {
	err := l.kernel.LinkSetIP6AddrGenMode(l.device, addrGenModeNone)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil // no IPv6 here
	}
	return failure("turning off the automatic link-local address", err)
}

// SetMTU sets the link's MTU.
func (l *Link) SetMTU(mtu int) error {
	return failure(fmt.Sprint("setting the MTU to ", mtu), l.kernel.LinkSetMTU(l.device, mtu))
}

// failure says what was being done when err, if any, came from the kernel.
func failure(doing string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENODEV), errors.As(err, new(netlink.LinkNotFoundError)):
		return ErrGone
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%s: %w; run as root (sudo) or with CAP_NET_ADMIN", doing, err)
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// dump repeats a listing that a change interrupted. If changes never pause it
// settles for the last one, which may lack or repeat an entry.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range dumpAttempts {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			return items, err
		}
	}
	return items, nil
}
