package ipoib

import (
	"encoding/binary"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/internal/stats"
)

// poller sleeps in ppoll(2). Go's own poller would add a hand-over between
// threads to every wake-up.
type poller struct {
	event int
	files []unix.PollFd
}

// The first entries of poller.files. The endpoint's follow.
const (
	pollEvent = iota
	pollStack
	pollDevice
	pollAdapter
)

func newPoller() (*poller, error) {
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("making an eventfd: %w", err)
	}
	return &poller{event: event}, nil
}

func (p *poller) sleep(e *engine, watchDevice bool, deadline time.Time) (ready readiness) {
	p.files = append(p.files[:0], readable(p.event), readable(e.stack.Fd()), readable(e.device.Fd()))
	if !watchDevice {
		p.files[pollDevice].Fd = -1
	}
	for _, fd := range e.link.Files() {
		p.files = append(p.files, readable(fd))
	}
	if !p.spin(e, deadline) {
		p.block(e, deadline)
	}

	ready.woken = p.files[pollEvent].Revents != 0
	ready.stack = p.files[pollStack].Revents != 0
	ready.device = p.files[pollDevice].Revents != 0
	for n, file := range p.files[pollAdapter:] {
		if file.Revents != 0 {
			ready.adapter |= 1 << n
		}
	}
	if ready.woken {
		var count [8]byte
		_, _ = unix.Read(p.event, count[:]) // cannot fail once readable
	}
	return ready
}

// spin looks without sleeping, for as long as the busy-poll setting allows after
// the last packet, and reports whether the wait is over.
func (p *poller) spin(e *engine, deadline time.Time) bool {
	if e.settings.BusyPoll == 0 {
		return false
	}
	end := e.lastPacket.Add(e.settings.BusyPoll)
	for now := time.Now(); now.Before(end); now = time.Now() {
		if p.peek(e) || !deadline.IsZero() && !now.Before(deadline) {
			return true
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // whom we wait for may share our core
	}
	return false
}

func (p *poller) peek(e *engine) bool {
	e.stats.Add(stats.SystemCalls, 1)
	var none unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL,
		uintptr(unsafe.Pointer(&p.files[0])), uintptr(len(p.files)), uintptr(unsafe.Pointer(&none)), 0, 0, 0)
	return errno == 0 && n > 0
}

func (p *poller) block(e *engine, deadline time.Time) {
	var timeout *unix.Timespec
	if !deadline.IsZero() {
		left := time.Until(deadline)
		if left <= 0 {
			p.peek(e)
			return
		}
		spec := unix.NsecToTimespec(int64(left))
		timeout = &spec
	}
	e.stats.Add(stats.SystemCalls, 1)
	_, _ = unix.Ppoll(p.files, timeout, nil) // an interruption makes an empty turn
}

func readable(fd int) unix.PollFd { return unix.PollFd{Fd: int32(fd), Events: unix.POLLIN} }

func (p *poller) wake() {
	_, _ = unix.Write(p.event, binary.NativeEndian.AppendUint64(nil, 1)) // fails only if already set
}

func (p *poller) close() { _ = unix.Close(p.event) }
