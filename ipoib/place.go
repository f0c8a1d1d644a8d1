package ipoib

import (
	"errors"
	"os"
	"time"

	"ipoibd/internal/host"
)

// Relocated receives after the operator has renamed the interface, or moved it to
// another network namespace, where it goes on working. Changes that nobody has
// received yet count as one.
func (i *Interface) Relocated() <-chan struct{} { return i.engine.relocated }

// Locate returns the interface's present name, and opens its network namespace.
func (i *Interface) Locate() (namespace *os.File, name string, err error) {
	device := i.engine.kernel.device
	if device == nil {
		return nil, "", errors.New("a TUN of the caller's has no known network namespace")
	}
	located := false
	closed := i.do(once(func(e *engine, _ time.Time) {
		e.helper.Do(func() { namespace, name, err = device.Locate() }, func(time.Time) { located = true })
	}), func(*engine, time.Time) bool { return located })
	if closed != nil {
		namespace.Close()
		return nil, "", closed
	}
	return namespace, name, err
}

func (e *engine) operatorRelocated(state host.State) {
	e.name = state.Name
	e.link.SetName(state.Name)
	select {
	case e.relocated <- struct{}{}:
	default:
	}
}
