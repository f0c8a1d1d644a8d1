// Package stream sends traffic whose fate can be told exactly: numbered UDP
// datagrams at a steady rate, and checksummed TCP transfers. The tests and the
// scripts share it, the latter through cmd/stream.
package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A datagram holds a CRC of the rest, a kind, a number, and random filling.
const (
	kindOffset   = 4
	numberOffset = 5
	// MinSize is the length of a datagram with no filling.
	MinSize = numberOffset + 8
)

const (
	kindData = iota
	kindEnd  // its number is the count of datagrams sent
	kindLast // the final repeat of kindEnd
)

const (
	// The end is announced several times, as the link may be losing packets.
	endRepeats  = 5
	endInterval = 10 * time.Millisecond
	// stragglerTime is how long a receiver that knows the end waits for the rest.
	stragglerTime = time.Second
	// maxBurst bounds the catching up of a sender that was kept off the processor,
	// which would otherwise turn a steady stream into a flood.
	maxBurst = 10 * time.Millisecond

	receiveBuffer = 16 << 20
)

// Spec describes a numbered stream.
type Spec struct {
	Size  int // bytes of UDP payload, at least MinSize
	Rate  int // datagrams a second
	Count int // zero for as many as there is time for
}

func (s Spec) String() string { return fmt.Sprintf("%d bytes at %d/s", s.Size, s.Rate) }

// Send writes the stream to w until it is complete or ctx ends, then tells the
// receiver how many datagrams there were, and returns that number.
func Send(ctx context.Context, w io.Writer, s Spec) (sent int, err error) {
	if s.Size < MinSize || s.Rate <= 0 || s.Count < 0 {
		return 0, fmt.Errorf("cannot send %v: use at least %d bytes, a positive rate and no negative count", s, MinSize)
	}
	datagram := make([]byte, s.Size)
	filling := rand.NewChaCha8([32]byte{})
	pace := pacer{interval: time.Second / time.Duration(s.Rate)}
	for ; ctx.Err() == nil && (s.Count == 0 || sent < s.Count); sent++ {
		pace.wait()
		_, _ = filling.Read(datagram[MinSize:]) // It never fails.
		if _, err := w.Write(seal(datagram, kindData, sent)); err != nil {
			return sent, fmt.Errorf("datagram %d: %w", sent, err)
		}
	}
	for range endRepeats - 1 {
		if _, err := w.Write(seal(datagram[:MinSize], kindEnd, sent)); err != nil {
			return sent, fmt.Errorf("announcing the end: %w", err)
		}
		time.Sleep(endInterval)
	}
	_, err = w.Write(seal(datagram[:MinSize], kindLast, sent))
	return sent, err
}

func seal(datagram []byte, kind byte, number int) []byte {
	datagram[kindOffset] = kind
	binary.BigEndian.PutUint64(datagram[numberOffset:], uint64(number))
	binary.BigEndian.PutUint32(datagram, crc32.ChecksumIEEE(datagram[kindOffset:]))
	return datagram
}

type pacer struct {
	interval time.Duration
	next     time.Time
}

func (p *pacer) wait() {
	now := time.Now()
	if p.next.IsZero() {
		p.next = now
	} else if now.Sub(p.next) > maxBurst {
		p.next = now.Add(-maxBurst)
	}
	time.Sleep(p.next.Sub(now))
	p.next = p.next.Add(p.interval)
}

// Listen opens a socket for Receive, with as much buffer as it may have. For a
// multicast address it joins the group on the named interface.
func Listen(address *net.UDPAddr, device string) (*net.UDPConn, error) {
	conn, err := listen(address, device)
	if err != nil {
		return nil, err
	}
	// Only the machine's root may pass net.core.rmem_max.
	if control(conn, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, receiveBuffer)
	}) != nil {
		_ = conn.SetReadBuffer(receiveBuffer) // Report.Overflowed shows if it was too small.
	}
	return conn, nil
}

func listen(address *net.UDPAddr, device string) (*net.UDPConn, error) {
	if !address.IP.IsMulticast() {
		return net.ListenUDP("udp", address)
	}
	link, err := net.InterfaceByName(device)
	if err != nil {
		return nil, fmt.Errorf("cannot join %v on %q: %w", address.IP, device, err)
	}
	return net.ListenMulticastUDP("udp", link, address)
}

func control(conn *net.UDPConn, do func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = do(int(fd)) })
	return errors.Join(err, failure)
}

// Receive reads one stream to its end. If ctx ends before the sender has been
// heard to stop, it returns an error beside the report so far.
func Receive(ctx context.Context, conn *net.UDPConn) (Report, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	var t tally
	var err error
	for buffer := make([]byte, 1<<16); err == nil && !t.complete(); {
		var n int
		if n, err = conn.Read(buffer); err == nil {
			t.add(buffer[:n], time.Now())
		}
		if err == nil && t.ended {
			err = conn.SetReadDeadline(time.Now().Add(stragglerTime))
		}
	}
	report := t.report()
	report.Overflowed = overflows(conn)
	switch {
	case !errors.Is(err, os.ErrDeadlineExceeded):
		return report, err
	case !t.ended:
		return report, errors.New("the end of the stream never arrived")
	}
	return report, nil
}
