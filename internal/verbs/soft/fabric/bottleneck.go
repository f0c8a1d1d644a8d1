package fabric

import (
	"net/netip"
	"time"
)

// Bottleneck is the switch port that leads to one host. The zero value is none.
type Bottleneck struct {
	Mbps int
	// Queue is the longest that a packet waits for the port. One that would wait
	// longer is lost.
	Queue time.Duration
}

// shaper is a Bottleneck and its backlog.
type shaper struct {
	Bottleneck
	freeAt time.Time
}

// SetBottleneck limits what reaches a host from now on. Packets that wait keep their times.
func (f *Fabric) SetBottleneck(addr netip.Addr, b Bottleneck) { f.host(addr).Bottleneck = b }

// pass moves p's time to when it has left the port, or reports that it is lost.
func (s *shaper) pass(p *Packet) bool {
	wait := max(s.freeAt.Sub(p.Time), 0)
	if s.Mbps > 0 {
		if wait > s.Queue {
			return false
		}
		wait += time.Duration(8*len(p.Data)) * time.Microsecond / time.Duration(s.Mbps)
		s.freeAt = p.Time.Add(wait)
	}
	p.Time = p.Time.Add(wait)
	return true
}
