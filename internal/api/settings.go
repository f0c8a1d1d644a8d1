// Package api holds the plain types that the daemon, its clients and package
// ipoib share. It imports only the standard library, so a client that uses them
// links no data plane. Field names and JSON names are promises: add, never rename.
package api

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// The sizes of an adapter's queues unless told, in full-size messages.
const (
	DefaultSendQueue = 128
	DefaultRecvQueue = 256
)

// Mode says how an interface sends. It receives in both ways regardless.
type Mode string

const (
	// Datagram sends everything over one unreliable-datagram queue pair.
	Datagram Mode = "datagram"
	// Connected opens a reliable connection to each peer that takes one.
	Connected Mode = "connected"
	// Auto keeps datagram mode's MTU, and holds a connection to a peer only while
	// that takes bulk traffic.
	Auto Mode = "auto"
)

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
	// AdaptivePoll looks for more work briefly before sleeping, while the traffic
	// looks like requests and responses.
	AdaptivePoll bool
	// Reassemble keeps IP fragments from the host until their packet is complete.
	// Turn it off where a packet's fragments can come by several interfaces.
	Reassemble bool

	// AcceptConnections lets peers send to this host over connections.
	AcceptConnections bool
	// Offload lets a GSO super-packet cross a connection to another ipoibd whole,
	// with its segment size and its unfinished checksum.
	Offload bool
	// ProbeRDMA lets peers try RDMA WRITE and READ on a scratch region of this host.
	ProbeRDMA bool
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
		AdaptivePoll:      true,
		Reassemble:        true,
		AcceptConnections: true,
		Offload:           true,
		MaxConnections:    4096,
		IdleTimeout:       time.Minute,
		MaxNeighbours:     16384,
		ReachableTime:     30 * time.Second,
		RetransmitTime:    time.Second,
		StaleTime:         10 * time.Minute,
		MaxGroups:         1024,
	}
}

const (
	minMTU = 68    // the least that IPv4 allows
	maxMTU = 65520 // that of connected mode
)

// Validate says what is wrong with s, if anything.
func (s Settings) Validate() error {
	switch {
	case s.Mode != Datagram && s.Mode != Connected && s.Mode != Auto:
		return fmt.Errorf("unknown mode %q: use %s, %s or %s", s.Mode, Datagram, Connected, Auto)
	case s.MTU != 0 && (s.MTU < minMTU || s.MTU > maxMTU):
		return fmt.Errorf("MTU %d is out of range: use %d to %d, or 0 for the mode's own", s.MTU, minMTU, maxMTU)
	case min(s.PeerQueueBytes, s.MaxConnections, s.MaxNeighbours, s.MaxGroups) <= 0,
		min(s.IdleTimeout, s.ReachableTime, s.RetransmitTime, s.StaleTime) <= 0:
		return errors.New("a limit or timer is not positive: start from DefaultSettings")
	}
	return nil
}

// Clone returns a copy that shares no memory with s.
func (s Settings) Clone() Settings {
	s.Peers, s.Allow = slices.Clone(s.Peers), slices.Clone(s.Allow)
	return s
}

// Setting is a tunable's bare key, such as cm.accept, and a value for it.
type Setting struct {
	Key   string `json:"key"`
	Value string `json:"value"`
}
