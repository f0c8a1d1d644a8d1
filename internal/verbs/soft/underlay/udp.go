package underlay

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/netns"
	"ipoibd/internal/stats"
	"ipoibd/internal/verbs/soft/roce"
	"ipoibd/internal/walk"
)

const (
	// The kernel charges socket buffers only for what is queued.
	unicastBuffer = 16 << 20
	groupBuffer   = 4 << 20

	// loopbackChoices is how many addresses from firstLoopback on Open tries.
	loopbackChoices = 4096
)

// overdue is a deadline that has passed on any clock.
var overdue = time.Time{}.Add(1)

var firstLoopback = netip.AddrFrom4([4]byte{127, 47, 91, 1})

// Positions in Files. The second is an epoll descriptor over all that is rarely
// readable, so that a sleep costs the same however many groups there are.
const (
	fileUnicast = iota
	fileOthers
)

// Options change how Open sets the sockets up.
type Options struct {
	// NoOffloads does without UDP_SEGMENT and UDP_GRO, as on an old kernel.
	NoOffloads bool
}

// udp is a Link on the kernel's sockets.
type udp struct {
	device
	options  Options
	counters *stats.Set
	home     *netns.Handle // group sockets are made later, perhaps on a thread in another namespace

	unicast     socket
	epoll       int
	watcher     watcher
	files       [2]int
	takesTrains bool

	groups      map[netip.Addr]*socket
	groupsByFd  map[int32]*socket
	groupList   walk.List[*socket]
	repair      walk.Cursor[*socket]
	resets      int // times that the kernel may have forgotten the memberships
	readyEvents [16]unix.EpollEvent

	sender   sender
	receiver receiver
}

// socket receives what is sent to one address.
type socket struct {
	fd        int // -1 if it could not be opened
	addr      netip.Addr
	joined    bool
	resets    int // udp.resets when it joined
	node      walk.Node[*socket]
	overflows uint32 // as last reported
}

// Open binds the RoCE port of an interface or an address in the calling
// thread's network namespace. With "" it takes a free address of 127/8.
func Open(underlay string, options Options) (Link, error) {
	u := &udp{
		options: options, counters: new(stats.Set), home: netns.Current(),
		unicast: socket{fd: -1}, epoll: -1,
		groups: map[netip.Addr]*socket{}, groupsByFd: map[int32]*socket{},
	}
	if err := u.open(underlay); err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

func (u *udp) open(underlay string) (err error) {
	if err := u.openNetlink(); err != nil {
		return fmt.Errorf("cannot watch the underlay: %w", err)
	}
	if underlay == "" {
		err = u.bindLoopback()
	} else if err = u.find(underlay); err == nil {
		err = u.bind()
	}
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("UDP port %d of %s is taken; each interface needs an underlay address of its own, and a loaded rdma_rxe module holds the port on all of them",
			roce.Port, u.addr)
	} else if err != nil {
		return err
	}
	if err := u.setUpSending(); err != nil {
		return fmt.Errorf("cannot set up the UDP socket on %s: %w", u.addr, err)
	}
	state, err := u.state()
	if err != nil {
		return err
	}
	u.watcher.latest.Store(&reading{state: state})
	u.files = [...]int{fileUnicast: u.unicast.fd, fileOthers: u.epoll}
	u.sender.init(u.addr.Is4(), u.index)
	return u.receiver.init()
}

func (u *udp) openNetlink() (err error) {
	if u.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	if u.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	if err := u.watcher.open(); err != nil {
		return err
	}
	return errors.Join(u.addToEpoll(u.watcher.monitor.Fd()), u.addToEpoll(u.watcher.wake))
}

func (u *udp) addToEpoll(fd int) error {
	return unix.EpollCtl(u.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

func (u *udp) bindLoopback() error {
	if err := u.findLoopback(); err != nil {
		return err
	}
	u.addr = firstLoopback
	for range loopbackChoices {
		if err := u.bind(); !errors.Is(err, unix.EADDRINUSE) {
			return err
		}
		u.addr = u.addr.Next()
	}
	u.addr = firstLoopback
	return unix.EADDRINUSE
}

func (u *udp) bind() error {
	fd, err := u.openSocket(u.addr, unicastBuffer)
	if err != nil {
		return fmt.Errorf("cannot bind UDP port %d of %s: %w", roce.Port, u.addr, err)
	}
	u.unicast = socket{fd: fd, addr: u.addr}
	return nil
}

// openSocket binds a socket to the RoCE port of the link's address or a group's.
func (u *udp) openSocket(addr netip.Addr, buffer int) (int, error) {
	var local unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16(), Port: roce.Port, ZoneId: uint32(u.index)}
	family := unix.AF_INET6
	if addr.Is4() {
		family, local = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: roce.Port}
	}
	var fd int
	err := u.home.Do(func() (err error) {
		fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return -1, err
	}
	// The link works without any of these, so a refusal is not an error.
	try := func(level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }
	setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, buffer)
	try(unix.SOL_SOCKET, unix.SO_RXQ_OVFL, 1)
	try(unix.IPPROTO_IP, unix.IP_FREEBIND, 1) // an IPv6 address may still be tentative
	if !u.options.NoOffloads {
		try(unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	}
	if addr.Is6() {
		try(unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1) // adapters send no UDP checksum
	}
	if addr.IsMulticast() {
		// Share the group with other daemons, and receive it on this interface only.
		try(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		try(unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, u.index)
		try(unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0)
	}
	if err := unix.Bind(fd, local); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// setBuffer goes past the system's ceiling where it may, and else up to it.
func setBuffer(fd, forced, plain, size int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size)
	}
}

func (u *udp) setUpSending() error {
	fd := u.unicast.fd
	setBuffer(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, unicastBuffer)
	u.takesTrains = !u.options.NoOffloads && unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0) == nil
	if u.addr.Is6() {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, u.index) // peers can stand in for multicast
		return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO)
	}
	_ = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Ifindex: int32(u.index)})
	// On a socket that is not connected, this also makes the identification
	// predictable, which the ICRC depends on.
	return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO)
}

func (u *udp) Addr() netip.Addr                { return u.addr }
func (u *udp) State() (State, error)           { return u.watcher.state() }
func (u *udp) ReadState() (State, error)       { return u.state() }
func (u *udp) SetCounters(counters *stats.Set) { u.counters = counters }
func (u *udp) TakesTrains() bool               { return u.takesTrains }
func (u *udp) Files() []int                    { return u.files[:] }

func (u *udp) Deadline() time.Time {
	if u.repair.Active() {
		return overdue
	}
	return time.Time{}
}

func (u *udp) Send(trains []Train, _ time.Time) (int, error) {
	u.counters.Add(stats.SystemCalls, 1)
	return u.sender.send(u.unicast.fd, trains)
}

func (u *udp) Receive(ready uint, _ time.Time) (trains []Train, changed bool) {
	if u.repair.Active() {
		u.repairGroups()
	}
	u.receiver.begin()
	if ready&(1<<fileOthers) != 0 {
		changed = u.receiveOthers()
	}
	if ready&(1<<fileUnicast) != 0 {
		u.receiver.read(&u.unicast, u.receiver.batchSize, u.counters)
	}
	return u.receiver.end(), changed
}

func (u *udp) receiveOthers() (changed bool) {
	u.counters.Add(stats.SystemCalls, 1)
	events := pollNow(u.epoll, u.readyEvents[:])
	for _, event := range events {
		switch group := u.groupsByFd[event.Fd]; {
		case group != nil:
			u.receiver.read(group, groupSlots/len(events), u.counters)
		case int(event.Fd) == u.watcher.wake:
			u.watcher.finishReading(&u.device)
			u.startRepair()
			changed = true
		case u.watcher.readNotifications(&u.device):
			u.resets++
		}
	}
	return changed
}

func (u *udp) Close() error {
	for group := range u.groups {
		u.Leave(group)
	}
	for _, fd := range []*int{&u.unicast.fd, &u.epoll} {
		if *fd >= 0 {
			unix.Close(*fd)
			*fd = -1
		}
	}
	u.watcher.close()
	if u.netlink != nil {
		u.netlink.Close()
	}
	u.home.Close()
	return u.receiver.close()
}
