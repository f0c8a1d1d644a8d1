package soft

import (
	"slices"
	"sync"

	"ipoibd/internal/verbs/soft/underlay"
)

const (
	// maxHeldFlows is more than the link holds back, unless it is out of descriptors.
	maxHeldFlows = 128
	// heldControl is how many control messages may join a held flow.
	heldControl = 192
)

// heldFlows keeps copies of the trains that the link had no room for. A held flow takes
// no more data, so it has about one batch at most. The zero value is empty.
type heldFlows struct {
	byFlow map[underlay.Flow]*heldFlow
	list   []*heldFlow // the same, in an order that a simulation can repeat
}

type heldFlow struct {
	flow     underlay.Flow
	since    uint64 // the outbox's batch that its first train is from
	controls int    // admitted since then
	memory   []byte
	trains   []underlay.Train
}

// spareFlows lets a flow that is held again and again do without allocations, and the
// collector take the memory back once that ends.
var spareFlows = sync.Pool{New: func() any { return new(heldFlow) }}

func (h *heldFlows) none() bool { return len(h.list) == 0 }

func (h *heldFlows) find(flow underlay.Flow) *heldFlow {
	if h.none() {
		return nil
	}
	return h.byFlow[flow]
}

// start holds a flow, and reports false if too many are held.
func (h *heldFlows) start(flow underlay.Flow, batch uint64) bool {
	if len(h.list) == maxHeldFlows {
		return false
	}
	if h.byFlow == nil {
		h.byFlow = map[underlay.Flow]*heldFlow{}
	}
	f, _ := spareFlows.Get().(*heldFlow)
	*f = heldFlow{flow: flow, since: batch, memory: f.memory[:0], trains: f.trains[:0]}
	h.byFlow[flow], h.list = f, append(h.list, f)
	return true
}

// drain offers each flow's trains to send, which returns those that must wait on.
func (h *heldFlows) drain(send func([]underlay.Train) []underlay.Train) {
	h.list = slices.DeleteFunc(h.list, func(f *heldFlow) bool {
		if rest := send(f.trains); len(rest) > 0 {
			if &rest[0] != &f.trains[0] {
				f.trains = append(f.trains[:0], rest...)
			}
			return false
		}
		delete(h.byFlow, f.flow)
		spareFlows.Put(f)
		return true
	})
}

func (f *heldFlow) admitControl() bool {
	f.controls++
	return f.controls <= heldControl
}

// keep copies a train. If memory has to grow, earlier trains go on using the old.
func (f *heldFlow) keep(t underlay.Train) {
	f.memory = append(f.memory, t.Data...)
	t.Data = f.memory[len(f.memory)-len(t.Data):]
	f.trains = append(f.trains, t)
}
