package link

import (
	"time"

	"ipoibd/internal/subnet"
	"ipoibd/internal/wire"
)

// sharingRecheck is how long a reading that found no kernel interface is trusted.
const sharingRecheck = 100 * time.Millisecond

// sharedSubnet is the subnet of a port that other interfaces may use too. The
// subnet administrator keeps one membership of a group for all of them, so none
// may leave while another is there. Loading ib_ipoib raises no event, so a leave
// waits for a fresh reading of the port, and later joins wait behind it.
type sharedSubnet struct {
	subnet.Subnet
	link    *Link
	sibling bool // another ipoibd has been heard on our port
	held    []func(now time.Time)
}

func (s *sharedSubnet) shared() bool { return s.sibling || s.link.port.info.KernelIPoIB }

func (s *sharedSubnet) Join(mgid wire.GID, m subnet.Membership, now time.Time, done func(subnet.Group, error, time.Time)) {
	s.inOrder(now, false, func(now time.Time) { s.Subnet.Join(mgid, m, now, done) })
}

func (s *sharedSubnet) Leave(mgid wire.GID, m subnet.Membership, now time.Time) {
	port := &s.link.port
	mustAsk := s.link.sa != nil && !s.shared() && (port.reading || now.Sub(port.readAt) >= sharingRecheck)
	if mustAsk && len(s.held) == 0 {
		port.reread(false)
	}
	s.inOrder(now, mustAsk, func(now time.Time) { s.Subnet.Leave(mgid, m, now) })
}

func (s *sharedSubnet) inOrder(now time.Time, hold bool, request func(time.Time)) {
	if hold || len(s.held) > 0 {
		s.held = append(s.held, request)
	} else {
		request(now)
	}
}

// release sends what waited for a reading of the port, unless a later one is due.
func (s *sharedSubnet) release(now time.Time) {
	if s.link.port.wanted {
		return
	}
	held := s.held
	s.held = nil
	for _, request := range held {
		request(now)
	}
}

func (s *sharedSubnet) Busy() bool { return len(s.held) > 0 || s.Subnet.Busy() }

// isSibling reports whether a station is another interface on our InfiniBand port.
func (l *Link) isSibling(station wire.Station) bool {
	return l.sa != nil && station.GID == l.self.GID && station.QPN != l.self.QPN
}

// meetSibling stops the leaving of groups.
func (l *Link) meetSibling() {
	s := l.subnet
	if !s.shared() {
		l.port.reread(true)
	}
	s.sibling = true
	s.SetShared(true)
}
