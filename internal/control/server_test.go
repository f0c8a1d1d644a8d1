package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"ipoibd/internal/nstest"
	"ipoibd/internal/tunable"
	"ipoibd/ipoib"
)

// fakeHandler counts the calls that need an operator's rights.
type fakeHandler struct {
	changes atomic.Int32
	// abandoned is told when a monitor's context ends.
	abandoned chan struct{}
}

func (h *fakeHandler) change() (Change, error) {
	h.changes.Add(1)
	return Change{}, nil
}

func (h *fakeHandler) Status() (Status, error)              { return Status{Version: "fake"}, nil }
func (h *fakeHandler) Tunables() ([]tunable.Setting, error) { return nil, errors.New("no tunables") }

func (h *fakeHandler) Resolve(_ context.Context, ip netip.Addr, _ bool) (ipoib.Resolution, error) {
	return ipoib.Resolution{IP: ip}, nil
}

func (h *fakeHandler) SetMode(_ context.Context, mode ipoib.Mode) (ipoib.Switch, error) {
	h.changes.Add(1)
	return ipoib.Switch{Mode: mode}, nil
}

func (h *fakeHandler) Set(context.Context, []tunable.Setting) (Change, error)  { return h.change() }
func (h *fakeHandler) Load(context.Context, []tunable.Setting) (Change, error) { return h.change() }
func (h *fakeHandler) Reload(context.Context) (Change, error)                  { return h.change() }
func (h *fakeHandler) Down() error                                             { return h.Flush() }

func (h *fakeHandler) Flush() error {
	h.changes.Add(1)
	return nil
}

func (h *fakeHandler) Monitor(ctx context.Context, classes []string) (<-chan ipoib.Record, error) {
	h.changes.Add(1)
	records := make(chan ipoib.Record, len(classes))
	for _, class := range classes {
		records <- ipoib.Record{Class: class}
	}
	context.AfterFunc(ctx, func() {
		close(records)
		h.abandoned <- struct{}{}
	})
	return records, nil
}

type fixture struct {
	*Server
	handler *fakeHandler
	client  *Client
	// asReader makes the next connections an ordinary user's.
	asReader atomic.Bool
}

func newFixture(t *testing.T) *fixture {
	nstest.Enter(t)
	f := &fixture{handler: &fakeHandler{abandoned: make(chan struct{}, 1)}}
	f.Server = NewServer(f.handler)
	f.isOperator = func(uint32) bool { return !f.asReader.Load() }
	l, err := Listen("ib0", Here)
	if err != nil {
		t.Fatal(err)
	}
	f.Serve(l)
	t.Cleanup(f.Close)
	if f.client, err = Find("", ""); err != nil {
		t.Fatal(err)
	}
	if _, err := f.client.Status(t.Context()); err != nil { // Find's own connection came first.
		t.Fatal(err)
	}
	return f
}

func TestRequestsAndErrorsTravel(t *testing.T) {
	f := newFixture(t)
	if s, err := f.client.SetMode(t.Context(), ipoib.Connected); err != nil || s.Mode != ipoib.Connected {
		t.Errorf("SetMode: %v, %v", s, err)
	}
	if _, err := f.client.Tunables(t.Context()); err == nil || err.Error() != "no tunables" {
		t.Errorf("Tunables: %v", err)
	}
	f.Close()
	if _, err := f.client.Status(t.Context()); !errors.Is(err, ErrNotRunning) {
		t.Errorf("after Close: %v", err)
	}
	if err := f.client.Down(t.Context()); err != nil {
		t.Errorf("Down after Close: %v", err)
	}
}

func TestReadersChangeNothing(t *testing.T) {
	f := newFixture(t)
	f.asReader.Store(true)
	for _, op := range []operation{opMode, opSet, opLoad, opReload, opFlush, opMonitor, opDown} {
		if _, err := call[any](t.Context(), f.client, quickTimeout, request{Op: op}); err == nil || !strings.Contains(err.Error(), "only root") {
			t.Errorf("%s: %v", op, err)
		}
	}
	if n := f.handler.changes.Load(); n != 0 {
		t.Errorf("%d calls reached the handler", n)
	}
	ip := netip.MustParseAddr("10.0.0.2")
	if r, err := f.client.Resolve(t.Context(), ip, false); err != nil || r.IP != ip {
		t.Errorf("Resolve: %v, %v", r, err)
	}
}

func TestReadersCannotLockOperatorsOut(t *testing.T) {
	f := newFixture(t)
	f.asReader.Store(true)
	var idle []net.Conn
	for range maxReadersPerUser {
		conn, _, err := f.client.dial()
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		idle = append(idle, conn)
	}
	if _, r, err := f.client.exchange(t.Context(), request{Version: version, Op: opStatus}); err != nil || !r.Busy || f.Refused() != 1 {
		t.Fatalf("one reader too many: %+v, %v, %d refused", r, err, f.Refused())
	}

	f.asReader.Store(false)
	if err := f.client.Flush(t.Context()); err != nil {
		t.Errorf("an operator: %v", err)
	}

	f.asReader.Store(true)
	idle[0].Close()
	if _, err := f.client.Status(t.Context()); err != nil {
		t.Errorf("a reader, once there is room: %v", err)
	}
}

func TestMonitorEndsWithItsClient(t *testing.T) {
	f := newFixture(t)
	stream, err := f.client.Monitor(t.Context(), []string{"cm", "sa"})
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"cm", "sa"} {
		if record, err := stream.Next(); err != nil || record.Class != want {
			t.Errorf("got %v, %v; want %s", record, err, want)
		}
	}
	stream.Close()
	select {
	case <-f.handler.abandoned:
	case <-time.After(10 * time.Second):
		t.Error("the monitor outlived its client")
	}
	if _, err := stream.Next(); !errors.Is(err, io.EOF) {
		t.Errorf("after Close: %v", err)
	}
}

func TestLongRequestsAreRefused(t *testing.T) {
	f := newFixture(t)
	_, err := f.client.Set(t.Context(), []tunable.Setting{{Value: strings.Repeat("x", 2*maxOperatorRequest)}})
	if err == nil || !strings.Contains(err.Error(), "longer than") {
		t.Errorf("got %v", err)
	}
}

// recordedConn plays back a request and keeps the reply.
type recordedConn struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (c *recordedConn) Read(b []byte) (int, error)       { return c.in.Read(b) }
func (c *recordedConn) Write(b []byte) (int, error)      { return c.out.Write(b) }
func (c *recordedConn) SetReadDeadline(time.Time) error  { return nil }
func (c *recordedConn) SetWriteDeadline(time.Time) error { return nil }

func FuzzRequest(f *testing.F) {
	for _, seed := range []string{
		`{"version":1,"op":"status"}`, `{"version":1,"op":"resolve","ip":"fe80::1%x","sa":true}`, `{"version":1,"op":"resolve"}`,
		`{"version":1,"op":"set","settings":[{"key":"mode","value":"x"}]}`, `{"version":1,"op":"monitor","classes":["cm"]}`,
		`{"version":1,"op":"status","OP":"down"}`, `{"version":2,"op":"down"}`, `null`, `[[[[`, "",
	} {
		f.Add([]byte(seed), true)
		f.Add([]byte(seed), false)
	}
	f.Fuzz(func(t *testing.T, data []byte, operator bool) {
		h := &fakeHandler{abandoned: make(chan struct{}, 1)}
		conn := &recordedConn{in: bytes.NewReader(data)}
		NewServer(h).converse(conn, operator)
		if !operator && h.changes.Load() > 0 {
			t.Fatal("a reader changed something")
		}
		var r reply
		// A client that has hung up, as this one has, may get no reply at all.
		if err := json.NewDecoder(&conn.out).Decode(&r); !errors.Is(err, io.EOF) && (r.Error == "") == (r.Result == nil) {
			t.Fatalf("the reply is %+v, %v", r, err)
		}
	})
}
