// Package client asks a running ipoibd how to reach an IP address over the
// fabric, as `ipoibd resolve` does. It needs no privilege.
//
// The daemon is found in the caller's network namespace, and is believed only
// if it belongs to root, to the caller, or to a user who may administer the
// network.
package client

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

// Resolution holds an address's GID, queue pair and path.
type Resolution = ipoib.Resolution

// ErrNotRunning is wrapped by errors when no daemon serves the interface.
var ErrNotRunning = control.ErrNotRunning

// Client is safe for concurrent use, holds nothing open between calls, and goes
// on working after the daemon restarts.
type Client struct {
	daemon atomic.Pointer[control.Client]
}

// New finds the daemon of the named interface, or with "" of the only one.
func New(name string) (*Client, error) {
	daemon, err := control.Find("", name)
	if err != nil {
		return nil, err
	}
	c := new(Client)
	c.daemon.Store(daemon)
	return c, nil
}

// Resolve answers from the daemon's neighbour table, which asks the link only
// on a miss.
func (c *Client) Resolve(ctx context.Context, ip netip.Addr) (Resolution, error) {
	return c.resolve(ctx, ip, false)
}

// ResolveSA looks for the address among the Address Translation Service records
// of an InfiniBand subnet administrator. They hold no queue pair.
func (c *Client) ResolveSA(ctx context.Context, ip netip.Addr) (Resolution, error) {
	return c.resolve(ctx, ip, true)
}

func (c *Client) resolve(ctx context.Context, ip netip.Addr, askSA bool) (Resolution, error) {
	ip = ip.WithZone("").Unmap()
	daemon := c.daemon.Load()
	r, err := daemon.Resolve(ctx, ip, askSA)
	if !errors.Is(err, ErrNotRunning) {
		return r, err
	}
	if daemon, err = control.Find("", daemon.Name); err != nil {
		return Resolution{}, err
	}
	c.daemon.Store(daemon)
	return daemon.Resolve(ctx, ip, askSA)
}
