package stream

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"net"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Report says what became of a numbered stream.
type Report struct {
	Sent     int `json:"sent"`
	Lost     int `json:"lost"`
	Repeated int `json:"repeated"`
	// Reordered counts those that came after one with a higher number.
	Reordered int `json:"reordered"`
	Damaged   int `json:"damaged"`
	// Overflowed counts those among the lost that did cross the link, and were
	// dropped by the receiver's own socket.
	Overflowed int `json:"overflowed"`
	// LongestGap is the longest time between two arrivals.
	LongestGap time.Duration `json:"longest_gap_ns"`
}

// Perfect reports whether something was sent, and all of it arrived once, in
// order and unharmed.
func (r Report) Perfect() bool {
	return r.Sent > 0 && r.Lost+r.Repeated+r.Reordered+r.Damaged == 0
}

func (r Report) String() string {
	text := fmt.Sprintf("%d sent, %d lost, %d repeated, %d reordered", r.Sent, r.Lost, r.Repeated, r.Reordered)
	if r.Damaged > 0 {
		text += fmt.Sprintf(", %d damaged", r.Damaged)
	}
	if r.Overflowed > 0 {
		text += fmt.Sprintf(" (the receiver's own socket dropped %d: raise net.core.rmem_max)", r.Overflowed)
	}
	return fmt.Sprintf("%s, longest gap %v", text, r.LongestGap.Round(100*time.Microsecond))
}

// tally is a Report in the making.
type tally struct {
	Report
	seen        map[int]uint64 // a bit for each number, 64 to a word
	distinct    int
	next        int // one above the highest number seen
	lastArrival time.Time
	ended       bool // Sent is known
	silent      bool // the sender has no more to say
}

func (t *tally) add(datagram []byte, now time.Time) {
	if len(datagram) < MinSize || binary.BigEndian.Uint32(datagram) != crc32.ChecksumIEEE(datagram[kindOffset:]) {
		t.Damaged++
		return
	}
	number := int(binary.BigEndian.Uint64(datagram[numberOffset:]) & math.MaxInt64)
	if kind := datagram[kindOffset]; kind != kindData {
		t.Sent, t.ended, t.silent = number, true, t.silent || kind == kindLast
		return
	}
	if t.seen == nil {
		t.seen, t.lastArrival = map[int]uint64{}, now
	}
	t.LongestGap, t.lastArrival = max(t.LongestGap, now.Sub(t.lastArrival)), now
	word, bit := number/64, uint64(1)<<(number%64)
	if t.seen[word]&bit != 0 {
		t.Repeated++
		return
	}
	t.seen[word] |= bit
	t.distinct++
	if number < t.next {
		t.Reordered++
	}
	t.next = max(t.next, number+1)
}

func (t *tally) complete() bool { return t.silent && t.distinct == t.Sent }

func (t *tally) report() Report {
	r := t.Report
	r.Sent = max(r.Sent, t.next)
	r.Lost = r.Sent - t.distinct
	return r
}

// overflows returns how many datagrams the socket has dropped, or 0 if the kernel
// does not say.
func overflows(conn *net.UDPConn) int {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_ = control(conn, func(fd int) error {
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		return nil
	})
	return int(info[unix.SK_MEMINFO_DROPS])
}
