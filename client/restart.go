package client

import (
	"context"
	"errors"

	"ipoibd/internal/control"
)

// ErrOldDaemon is wrapped by errors when the daemon is of a release that lacks the call.
var ErrOldDaemon = control.ErrOldDaemon

// Restarted is the outcome of Restart.
type Restarted = control.Restarted

// Restart moves the daemon onto its installed binary under load, and keeps the
// device and the settings in force. If that binary cannot start, the old one goes
// on and the error says why. A daemon that is too old gives ErrOldDaemon.
func (c *Client) Restart(ctx context.Context) (Restarted, error) {
	outcome, err := c.daemon.Load().Restart(ctx)
	if !errors.Is(err, ErrNotRunning) {
		return outcome, err
	}
	if _, err := c.Summary(ctx); err != nil { // It finds a daemon that has replaced ours.
		return outcome, err
	}
	return c.daemon.Load().Restart(ctx)
}
