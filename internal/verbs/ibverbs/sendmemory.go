package ibverbs

import (
	"errors"

	"ipoibd/internal/verbs/ibverbs/ibv"
	"ipoibd/internal/verbs/slab"
)

// sendMemory is the pool, pinned in two steps. Only connections need most of its
// large slots, so those are pinned when the first one sends. That takes
// milliseconds, and is done on a goroutine while the other slots serve.
type sendMemory struct {
	pool         *slab.Pool
	first, later ibv.MR
	pinning      chan ibv.MR // not nil once the second step has begun
	pinned       bool        // and it has ended, perhaps in failure
}

func (m *sendMemory) openPool(device *ibv.Device, slots slab.Config) (err error) {
	if m.pool, err = slab.New(slots); err != nil {
		return err
	}
	first, _ := m.pool.Regions()
	m.first, err = device.Register(first)
	return err
}

// growPool takes the second step as far as it goes without waiting. The limit on locked
// memory was checked at the start. If pinning fails nonetheless, fewer messages are
// on their way at once.
func (m *sendMemory) growPool(device *ibv.Device) {
	switch {
	case m.pinned:
	case m.pinning == nil:
		result := make(chan ibv.MR, 1)
		_, later := m.pool.Regions()
		m.pinning = result
		go func() {
			mr, _ := device.Register(later)
			result <- mr
		}()
	case len(m.pinning) > 0:
		if m.later, m.pinned = <-m.pinning, true; m.later != 0 {
			m.pool.Grow()
		}
	}
}

// addTo puts a message on the list, with the keys of the regions that it lies in.
func (m *sendMemory) addTo(list *ibv.SendList, message *slab.Message) *ibv.SendWR {
	wr := list.Add(message.Head, message.Body, m.first.Key())
	if m.pool.IsLater(message.Body) {
		list.SetBodyKey(m.later.Key())
	}
	return wr
}

func (m *sendMemory) closePool() error {
	if m.pinning != nil && !m.pinned {
		m.later = <-m.pinning
	}
	m.pinned = true
	err := errors.Join(m.first.Destroy(), m.later.Destroy())
	if m.pool != nil {
		err = errors.Join(err, m.pool.Close())
	}
	return err
}
