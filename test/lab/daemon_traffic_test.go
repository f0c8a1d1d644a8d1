//go:build lab

package lab

import (
	"bytes"
	"context"
	"crypto/rand"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"ipoibd/test/stream"
)

const (
	smallDatagram = 100
	transferSize  = 512 << 10
	// tryTime is the wait for a datagram that will be sent again if it is lost.
	tryTime = 250 * time.Millisecond
)

// inbox is a UDP socket, with the address at which others reach it.
type inbox struct {
	*net.UDPConn
	address netip.AddrPort
}

// listen opens an inbox for a unicast, broadcast or multicast address.
func (m *machine) listen(t testing.TB, ip string) inbox {
	t.Helper()
	return m.listenAt(t, netip.AddrPortFrom(netip.MustParseAddr(ip), 0))
}

func (m *machine) listenAt(t testing.TB, address netip.AddrPort) inbox {
	t.Helper()
	local := net.UDPAddrFromAddrPort(address)
	if !address.Addr().IsMulticast() {
		local.IP = nil
	}
	var in inbox
	m.inside(t, func() (err error) {
		in.UDPConn, err = stream.Listen(local, m.link)
		return err
	})
	in.address = netip.AddrPortFrom(address.Addr(), in.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	return in
}

// got waits for one particular datagram.
func (in inbox) got(payload []byte, limit time.Duration) bool {
	_ = in.SetReadDeadline(time.Now().Add(limit))
	for buffer := make([]byte, len(payload)+1); ; {
		n, err := in.Read(buffer)
		if err != nil || bytes.Equal(buffer[:n], payload) {
			return err == nil
		}
	}
}

// dial opens a socket that sends through the machine's interface.
func (m *machine) dial(t testing.TB, network string, to netip.AddrPort) (conn net.Conn) {
	t.Helper()
	dialer := net.Dialer{Timeout: patience, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = syscall.BindToDevice(int(fd), m.link) })
		return err
	}}
	m.inside(t, func() (err error) {
		conn, err = dialer.Dial(network, to.String())
		return err
	})
	return conn
}

// post sends one datagram that is like no other, and returns it.
func (m *machine) post(t testing.TB, to netip.AddrPort, size int) []byte {
	t.Helper()
	conn := m.dial(t, "udp", to)
	defer conn.Close()
	payload := make([]byte, size)
	_, _ = rand.Read(payload)  // It never fails.
	_, _ = conn.Write(payload) // The inbox tells.
	return payload
}

// reaches makes one try to get a datagram to a machine, at one of its addresses.
func (m *machine) reaches(t testing.TB, to *machine, ip string, size int) bool {
	t.Helper()
	in := to.listen(t, ip)
	defer in.Close()
	return in.got(m.post(t, in.address, size), tryTime)
}

// awaitReach sends until a datagram arrives. That allows for a join under way,
// and for Linux, which drops packets while it looks for a path or an MTU.
func (m *machine) awaitReach(t testing.TB, to *machine, ip string) {
	t.Helper()
	in := to.listen(t, ip)
	defer in.Close()
	m.awaitDelivery(t, in, smallDatagram)
}

func (m *machine) awaitDelivery(t testing.TB, in inbox, size int) {
	t.Helper()
	eventually(t, "a datagram from "+m.link+" to "+in.address.String(), func() bool {
		return in.got(m.post(t, in.address, size), tryTime)
	})
}

// awaitContact waits until both families work in both directions.
func awaitContact(t testing.TB, a, b *machine) {
	t.Helper()
	for family := range a.addresses() {
		a.awaitReach(t, b, b.addresses()[family])
		b.awaitReach(t, a, a.addresses()[family])
	}
}

// ping needs an answer to its only request.
func (m *machine) ping(t testing.TB, arguments string) {
	t.Helper()
	m.run(t, "ping -n -c 1 -W %.0f %s", patience.Seconds(), arguments)
}

// transfer sends bulk TCP to a machine, and compares the two ends' checksums.
func (m *machine) transfer(t testing.TB, to *machine, ip string) {
	t.Helper()
	var listener *net.TCPListener
	to.inside(t, func() (err error) {
		listener, err = net.ListenTCP("tcp", nil)
		return err
	})
	defer listener.Close()
	out := m.dial(t, "tcp", netip.AddrPortFrom(netip.MustParseAddr(ip), listener.Addr().(*net.TCPAddr).AddrPort().Port()))
	deadline := time.Now().Add(2 * patience)
	sent := make(chan stream.Digest, 1)
	go func() {
		defer out.Close()
		_ = out.SetDeadline(deadline)
		digest, _ := stream.Upload(t.Context(), out, transferSize, 0) // The receiver tells.
		sent <- digest
	}()
	check(t, listener.SetDeadline(deadline))
	in, err := listener.Accept()
	check(t, err)
	defer in.Close()
	check(t, in.SetDeadline(deadline))
	if got, err := stream.Download(in); err != nil || got != <-sent || got.Bytes != transferSize {
		t.Fatalf("TCP from %s to %s: got %v of %d: %v", m.link, ip, got, transferSize, err)
	}
}

// startStream sends numbered datagrams. The function that it returns ends them,
// and fails the test unless each arrived once and in order.
func (m *machine) startStream(t testing.TB, to *machine, ip string, spec stream.Spec) (finish func() stream.Report) {
	t.Helper()
	in := to.listen(t, ip)
	out := m.dial(t, "udp", in.address)
	sending, stopSending := context.WithCancel(t.Context())
	receiving, stopReceiving := context.WithCancel(t.Context())
	var (
		report              stream.Report
		sendErr, receiveErr error
		sent, received      = make(chan struct{}), make(chan struct{})
	)
	go func() {
		defer close(sent)
		defer out.Close()
		_, sendErr = stream.Send(sending, out, spec)
	}()
	go func() {
		defer close(received)
		defer in.Close()
		report, receiveErr = stream.Receive(receiving, in.UDPConn)
	}()
	return func() stream.Report {
		t.Helper()
		stopSending()
		<-sent
		defer time.AfterFunc(patience, stopReceiving).Stop()
		<-received
		if sendErr != nil || receiveErr != nil || !report.Perfect() {
			t.Errorf("from %s to %s: %v (sender: %v, receiver: %v)", m.link, ip, report, sendErr, receiveErr)
		}
		return report
	}
}
