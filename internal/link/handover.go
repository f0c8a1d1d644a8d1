package link

import "time"

// Before another process takes the link over, its connections end in two steps, and
// lose nothing. Each step is undone by false.

// Dismiss has the peers end their connections to us, while traffic flows.
func (l *Link) Dismiss(on bool, _ time.Time) { l.connections.Dismiss(on) }

// Dismissed reports whether no connection can still bring data.
func (l *Link) Dismissed(now time.Time) bool { return l.connections.Dismissed(now) }

// Quiesce moves every peer to UD, whatever the mode.
func (l *Link) Quiesce(on bool, _ time.Time) {
	l.quiescing = on
	l.applyPolicy()
}

// Quiet reports whether every peer has moved, and no packet waits in any queue.
func (l *Link) Quiet() bool { return l.peers.Settled() && l.cfg.Outbox.Empty() && !l.host.Busy() }
