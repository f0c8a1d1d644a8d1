package soft

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/stats"
	"ipoibd/internal/verbs/slab"
	"ipoibd/internal/verbs/soft/roce"
	"ipoibd/internal/verbs/soft/underlay"
)

const (
	// Data starts no new train beyond these marks, which keep a batch within the
	// cache and within one system call.
	dataBytes  = 192 << 10
	dataTrains = 64
	// The room above them is for control messages while the link is busy.
	outboxBytes  = dataBytes + 3*underlay.MaxTrainBytes
	outboxTrains = 4 * dataTrains

	// A busy link is tried again after a wait that doubles between these bounds.
	minBusyWait = 100 * time.Microsecond
	maxBusyWait = 10 * time.Millisecond
)

// outbox lays finished packets end to end, in the order in which they are to
// leave, and joins runs of them into trains.
type outbox struct {
	link     underlay.Link
	source   netip.Addr
	counters *stats.Set
	now      time.Time
	icrc     roce.ICRC

	memory     []byte
	used       int
	trains     []underlay.Train
	sent       int // trains that have left
	inLast     int // packets in the last train; 0 if it takes no more
	trainsWork bool
	emptied    uint64 // counts the times that all had left

	watched  bool // the caller has seen a message wait, and needs a turn once it has left
	blocked  bool // the link is busy
	busyWait time.Duration
	retryAt  time.Time
}

func (o *outbox) init(link underlay.Link, counters *stats.Set) (err error) {
	o.link, o.source, o.counters, o.trainsWork = link, link.Addr(), counters, link.TakesTrains()
	o.memory, err = slab.Map(outboxBytes)
	return err
}

func (o *outbox) empty() bool { return len(o.trains) == 0 }

// add queues one packet, and reports false if there is no room. It sends what
// is queued when that makes room, so it fails only while the link is busy.
func (o *outbox) add(to netip.Addr, h *roce.Header, head, body []byte, control bool) bool {
	size := h.Len(len(head) + len(body))
	if !o.extends(to, size) && !o.start(to, size, control) {
		o.watched = true
		return false
	}
	train := &o.trains[len(o.trains)-1]
	train.Data = train.Data[:len(train.Data)+size]
	packet := o.memory[o.used : o.used+size]
	o.used += size
	h.Put(packet, head, body)
	o.icrc.Seal(packet, uint16(o.inLast))
	o.inLast++
	if size < train.Segment || o.inLast == underlay.MaxTrainPackets || !o.trainsWork {
		o.inLast = 0
	}
	return true
}

// extends reports whether the last train can take the packet. Groups get no
// trains, because the kernel has mishandled their looped-back copies.
func (o *outbox) extends(to netip.Addr, size int) bool {
	if o.inLast == 0 {
		return false
	}
	train := &o.trains[len(o.trains)-1]
	return size <= train.Segment && len(train.Data)+size <= underlay.MaxTrainBytes && to == train.To && !to.IsMulticast()
}

func (o *outbox) start(to netip.Addr, size int, control bool) bool {
	if o.dataFull() && !o.blocked {
		o.flush()
	}
	if o.dataFull() && !control || o.used+underlay.MaxTrainBytes > len(o.memory) || len(o.trains) >= outboxTrains {
		return false
	}
	o.trains = append(o.trains, underlay.Train{To: to, Segment: size, Data: o.memory[o.used:o.used]})
	o.inLast = 0
	o.icrc.SetFlow(o.source, to, roce.Port)
	return true
}

func (o *outbox) dataFull() bool { return o.used >= dataBytes || len(o.trains) >= dataTrains }

// flush sends until all has left or the link is busy.
func (o *outbox) flush() {
	if o.empty() {
		return
	}
	o.inLast = 0
	for refused := false; o.sent < len(o.trains); {
		n, err := o.link.Send(o.trains[o.sent:], o.now)
		o.sent += n
		switch {
		case err == nil:
			// A bad route gives the same errors as a device that cannot segment.
			// Only a packet that passes alone shows that the train was at fault.
			o.trainsWork = o.trainsWork && !refused
			o.busyWait = 0
		case errors.Is(err, underlay.ErrBusy):
			o.block()
			return
		case errors.Is(err, underlay.ErrTrainRefused):
			o.splitTrain()
		default:
			o.dropFirst()
		}
		refused = errors.Is(err, underlay.ErrTrainRefused)
	}
	o.trains, o.used, o.sent, o.blocked = o.trains[:0], 0, 0, false
	o.emptied++
}

func (o *outbox) block() {
	if !o.blocked || o.busyWait == 0 || !o.now.Before(o.retryAt) {
		o.busyWait = min(max(2*o.busyWait, minBusyWait), maxBusyWait)
		o.blocked, o.retryAt = true, o.now.Add(o.busyWait)
	}
}

func (o *outbox) dropFirst() {
	o.counters.Drops[stats.DropSendFailed] += uint64(o.trains[o.sent].Packets())
	o.sent++
}

// splitTrain turns the first unsent train into single packets. Each will now have
// identification 0, and so needs a new ICRC.
func (o *outbox) splitTrain() {
	train := o.trains[o.sent]
	o.icrc.SetFlow(o.source, train.To, roce.Port)
	var room [underlay.MaxTrainPackets]underlay.Train
	singles := room[:0]
	for len(train.Data) > 0 {
		packet := train.Next()
		o.icrc.Seal(packet, 0)
		singles = append(singles, underlay.Train{To: train.To, Data: packet, Segment: len(packet)})
	}
	o.trains, o.sent = slices.Replace(o.trains, 0, o.sent+1, singles...), 0
}

// close sends what it can. Afterwards add always fails.
func (o *outbox) close() error {
	for o.flush(); o.sent < len(o.trains); {
		o.dropFirst()
	}
	memory := o.memory
	*o = outbox{emptied: o.emptied + 1}
	if memory == nil {
		return nil
	}
	return unix.Munmap(memory)
}
