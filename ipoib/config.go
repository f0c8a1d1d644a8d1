package ipoib

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"ipoibd/internal/wire"
)

// Mode says how an interface sends. It receives in both ways regardless.
type Mode string

const (
	// Datagram sends everything over one unreliable-datagram queue pair.
	Datagram Mode = "datagram"
	// Connected opens a reliable connection to each peer that takes one.
	Connected Mode = "connected"
)

// Config describes an interface. Only Name is required.
type Config struct {
	// Name is the interface's name. One such as ib0.8001 implies its P_Key.
	Name string
	// Device chooses a real adapter's port, as NAME, NAME:PORT or a port GUID.
	Device string
	// Underlay chooses the embedded adapter, on a network interface or one of
	// its addresses. With neither, Open takes the first RDMA port, an active one
	// if any, and failing that the embedded adapter on a loopback address.
	Underlay string
	// PKey is the partition, with or without bit 0x8000. Zero means the one
	// that Name implies, or else the port's first.
	PKey uint16
	// Netns names the network namespace to put the interface in, as `ip netns`
	// does, or gives its path. The adapter stays in the caller's.
	Netns string
	// Addresses are added to the interface.
	Addresses []netip.Prefix

	// SendQueue and RecvQueue size the adapter's queues, in full-size messages.
	// Zero means 128 and 256.
	SendQueue, RecvQueue int
	// ClaimQP1 takes the connection management class on a real adapter, so that
	// kernel IPoIB peers can connect to this host. It keeps ib_cm from loading.
	ClaimQP1 bool

	// Settings are those to start with. Nil means DefaultSettings.
	Settings *Settings
	// Logger receives the interface's rate-limited log. Nil discards it.
	Logger *slog.Logger
}

// Settings can change while the interface runs. Start from DefaultSettings.
type Settings struct {
	Mode Mode
	// MTU is a ceiling that is kept across switches. Zero means the largest
	// that the mode allows. `ip link set mtu` sets it too.
	MTU int
	// PeerQueueBytes bounds the packets that wait for one peer. More than
	// 12 MiB has no effect.
	PeerQueueBytes int
	// BusyPoll is how long to look for more work before sleeping.
	BusyPoll time.Duration

	// AcceptConnections lets peers send to this host over connections.
	AcceptConnections bool
	// MaxConnections bounds the connections in each direction.
	MaxConnections int
	// IdleTimeout closes a connection that has carried nothing for so long.
	IdleTimeout time.Duration

	// MaxNeighbours bounds the neighbour table.
	MaxNeighbours int
	// ReachableTime is how long a neighbour's answer is believed.
	ReachableTime time.Duration
	// RetransmitTime is the longest wait between two requests for a neighbour.
	RetransmitTime time.Duration
	// StaleTime is how long an unused neighbour is kept.
	StaleTime time.Duration
	// MaxGroups bounds the multicast groups joined or sent to.
	MaxGroups int

	// Peers get a copy of each group packet, for underlays without multicast.
	// Embedded adapter only.
	Peers []netip.Addr
	// Allow lists sources to accept beyond the underlay's subnets and Peers.
	// Embedded adapter only.
	Allow []netip.Prefix
	// PublishATS keeps a service record at the subnet administrator for each of
	// the interface's addresses. InfiniBand only.
	PublishATS bool
}

// DefaultSettings returns the settings that an interface has unless told.
func DefaultSettings() Settings {
	return Settings{
		Mode:              Datagram,
		PeerQueueBytes:    8 << 20,
		AcceptConnections: true,
		MaxConnections:    4096,
		IdleTimeout:       time.Minute,
		MaxNeighbours:     16384,
		ReachableTime:     30 * time.Second,
		RetransmitTime:    time.Second,
		StaleTime:         10 * time.Minute,
		MaxGroups:         1024,
	}
}

// minMTU is the least that IPv4 allows.
const minMTU = 68

func (s Settings) check() error {
	switch {
	case s.Mode != Datagram && s.Mode != Connected:
		return fmt.Errorf("unknown mode %q: use %s or %s", s.Mode, Datagram, Connected)
	case s.MTU != 0 && (s.MTU < minMTU || s.MTU > wire.ConnectedMTU):
		return fmt.Errorf("MTU %d is out of range: use %d to %d, or 0 for the mode's own", s.MTU, minMTU, wire.ConnectedMTU)
	case min(s.PeerQueueBytes, s.MaxConnections, s.MaxNeighbours, s.MaxGroups) <= 0,
		min(s.IdleTimeout, s.ReachableTime, s.RetransmitTime, s.StaleTime) <= 0:
		return errors.New("a limit or timer is not positive: start from DefaultSettings")
	}
	return nil
}
