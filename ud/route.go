package ud

import (
	"errors"
	"time"

	"ipoibd/internal/outbox"
	"ipoibd/internal/stats"
	"ipoibd/internal/subnet"
	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// Route leads to one interface's UD queue pair.
type Route struct {
	target
	link     *Link
	to       wire.ID
	changed  func(time.Time)
	closed   bool
	refusals int // in a row
}

// NewRoute returns a route that asks for its path when first prepared. changed
// runs, from the subnet's Tick or Handle, after each answer.
func (l *Link) NewRoute(to wire.ID, changed func(now time.Time)) *Route {
	return &Route{link: l, to: to, changed: changed}
}

// Prepare asks for the path if it is missing, and reports whether a packet has a
// chance: false during the pause after a failure.
func (r *Route) Prepare(now time.Time) bool {
	if r.shouldAsk(now) {
		r.Refresh(now)
	}
	return r.hopeful()
}

// Refresh asks for the path again. The old one serves until the answer comes.
func (r *Route) Refresh(now time.Time) {
	if !r.asking {
		r.asking = true
		r.link.timers.Stop(&r.timer)
		r.link.cfg.Subnet.Path(r.to.GID, now, r.answered)
	}
}

func (r *Route) answered(path verbs.Path, err error, now time.Time) {
	if r.asking = false; r.closed {
		return
	}
	if err == nil {
		err = r.open(r.link, path, r.to)
	}
	if err == nil {
		r.refusals = 0
	} else {
		r.link.cfg.Log.Debug("no path to a peer", "peer", r.to, "error", err)
		r.fail(r.link, err, stats.DropNoPath, now)
		// A manager that has just started may not know the peer yet, so the old
		// path outlasts a few refusals, and any number of silences.
		if !errors.Is(err, subnet.ErrNoAnswer) {
			r.refusals++
		}
		if r.refusals > keptRefusals {
			r.close()
		} else if r.address != nil {
			r.link.timers.Set(&r.timer, r.Refresh, r.retryAt)
		}
	}
	r.changed(now)
}

const keptRefusals = 4

// Lane returns the way out, or nil while there is no path.
func (r *Route) Lane() *outbox.Lane {
	if r.address == nil {
		return nil
	}
	return &r.lane
}

// Asking reports whether a request for the path is under way.
func (r *Route) Asking() bool { return r.asking }

// Path is valid while Lane is not nil.
func (r *Route) Path() verbs.Path { return r.path }

// Err says why the last request for the path failed, unless another is under way.
func (r *Route) Err() error {
	if r.asking {
		return nil
	}
	return r.err
}

// SendControl sends one of the link's own messages, as soon as there is a path.
func (r *Route) SendControl(message []byte, now time.Time) {
	if r.Prepare(now) {
		r.sendControl(r.link, message)
	} else {
		r.link.cfg.Stats.Drop(stats.DropNoPath)
	}
}

// Close frees the route.
func (r *Route) Close() {
	r.closed = true
	r.link.timers.Stop(&r.timer)
	r.discardControl(r.link, stats.DropNoPath)
	r.close()
}
