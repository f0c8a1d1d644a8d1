package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	host "ipoibd/internal/host/netdev"
	"ipoibd/internal/tunable"
	"ipoibd/ipoib"
)

const (
	// quickTimeout is for requests that never wait on the fabric.
	quickTimeout = 10 * time.Second
	slowTimeout  = requestTimeout + ioTimeout
	// retryInterval paces attempts on a daemon that has no room for a client.
	retryInterval = 10 * time.Millisecond
)

// Client talks to one daemon. It holds no connection between calls, and is safe
// for concurrent use.
type Client struct {
	Name string
	// PID is 0 if the daemon is outside the caller's PID namespace.
	PID int
	// Away says that the interface is in another network namespace.
	Away bool

	address, netns string
}

// Status returns the state of the interface and its daemon.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, quickTimeout, request{Op: opStatus})
}

// Tunables returns the present value of every tunable.
func (c *Client) Tunables(ctx context.Context) ([]tunable.Setting, error) {
	return call[[]tunable.Setting](ctx, c, quickTimeout, request{Op: opTunables})
}

// Resolve looks an address up on the link, or at the subnet administrator.
func (c *Client) Resolve(ctx context.Context, ip netip.Addr, askSA bool) (ipoib.Resolution, error) {
	return call[ipoib.Resolution](ctx, c, slowTimeout, request{Op: opResolve, IP: ip, AskSA: askSA})
}

// SetMode switches the mode and waits for the paths to be rebuilt.
func (c *Client) SetMode(ctx context.Context, mode ipoib.Mode) (ipoib.Switch, error) {
	return call[ipoib.Switch](ctx, c, slowTimeout, request{Op: opMode, Mode: mode})
}

// Set calls Handler.Set.
func (c *Client) Set(ctx context.Context, settings []tunable.Setting) (Change, error) {
	return call[Change](ctx, c, slowTimeout, request{Op: opSet, Settings: settings})
}

// Load calls Handler.Load.
func (c *Client) Load(ctx context.Context, settings []tunable.Setting) (Change, error) {
	return call[Change](ctx, c, slowTimeout, request{Op: opLoad, Settings: settings})
}

// Reload calls Handler.Reload.
func (c *Client) Reload(ctx context.Context) (Change, error) {
	return call[Change](ctx, c, slowTimeout, request{Op: opReload})
}

// Flush empties the neighbour table.
func (c *Client) Flush(ctx context.Context) error {
	_, err := call[struct{}](ctx, c, quickTimeout, request{Op: opFlush})
	return err
}

// Down returns when the interface is gone, and as a rule the process too.
func (c *Client) Down(ctx context.Context) error {
	process, openErr := unix.PidfdOpen(c.PID, 0)
	if openErr == nil {
		defer unix.Close(process)
	}
	// A daemon that something else stopped meanwhile is down all the same.
	if _, err := call[struct{}](ctx, c, quickTimeout, request{Op: opDown}); err != nil && !errors.Is(err, ErrNotRunning) {
		return err
	}
	if openErr == nil {
		const exitWaitMillis = 1000
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, exitWaitMillis)
	}
	return nil
}

// Stream is a running monitor.
type Stream struct {
	conn    net.Conn
	decoder *json.Decoder
}

// Monitor starts to follow records of the given classes.
func (c *Client) Monitor(ctx context.Context, classes []string) (*Stream, error) {
	s, _, err := c.ask(ctx, quickTimeout, request{Op: opMonitor, Classes: classes})
	return s, err
}

// Next waits for a record. It returns io.EOF when the daemon has stopped or the
// stream is closed.
func (s *Stream) Next() (ipoib.Record, error) {
	var record ipoib.Record
	err := s.decoder.Decode(&record)
	if isHangUp(err) || errors.Is(err, net.ErrClosed) {
		err = io.EOF
	}
	return record, err
}

// Close ends the stream, and may be called while Next waits.
func (s *Stream) Close() error { return s.conn.Close() }

func call[T any](ctx context.Context, c *Client, timeout time.Duration, req request) (T, error) {
	var result T
	s, raw, err := c.ask(ctx, timeout, req)
	if err != nil {
		return result, err
	}
	s.Close()
	return result, json.Unmarshal(raw, &result)
}

// ask gets the reply to a request, and leaves the connection open.
func (c *Client) ask(ctx context.Context, timeout time.Duration, req request) (*Stream, json.RawMessage, error) {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req.Version = version
	wasBusy := false
	for limited.Err() == nil {
		s, r, err := c.exchange(limited, req)
		switch {
		case r.Busy || errors.Is(err, syscall.EAGAIN):
			wasBusy = true
			time.Sleep(retryInterval)
		case r.Error != "":
			return nil, nil, errors.New(r.Error)
		case err == nil:
			return s, r.Result, nil
		case isHangUp(err) || errors.Is(err, syscall.ECONNREFUSED):
			return nil, nil, fmt.Errorf("%w for %s any more: start one with `ipoibd up %[2]s`", ErrNotRunning, c.Name)
		case limited.Err() == nil:
			return nil, nil, fmt.Errorf("cannot talk to the daemon of %s: %w", c.Name, err)
		}
	}
	switch {
	case ctx.Err() != nil:
		return nil, nil, ctx.Err()
	case wasBusy:
		return nil, nil, fmt.Errorf("the daemon of %s has too many clients: close some, or try again", c.Name)
	}
	return nil, nil, fmt.Errorf("the daemon of %s did not answer within %v: see whether process %d is stopped", c.Name, timeout, c.PID)
}

// exchange makes one attempt. It returns a stream only with a good reply.
func (c *Client) exchange(ctx context.Context, req request) (*Stream, reply, error) {
	var r reply
	conn, _, err := c.dial()
	if err != nil {
		return nil, r, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// A daemon that hangs up before reading everything has still said why.
	_ = json.NewEncoder(conn).Encode(req)
	decoder := json.NewDecoder(conn)
	if err := decoder.Decode(&r); err != nil || r.Error != "" {
		conn.Close()
		return nil, r, err
	}
	return &Stream{conn, decoder}, r, nil
}

// dial connects without blocking, and checks who listens.
func (c *Client) dial() (conn *net.UnixConn, pid int, err error) {
	err = host.InNamespace(c.netns, func() (err error) {
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: c.address})
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	peer, err := credentials(conn)
	if err != nil || !mayBeDaemon(peer) {
		conn.Close()
		return nil, 0, fmt.Errorf("%w: the listener is not a daemon", syscall.ECONNREFUSED)
	}
	return conn, int(peer.Pid), nil
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)
}
