package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"ipoibd/ipoib"
)

// Operators are root and the daemon's owner; everyone else is a reader. The two
// have separate allowances, so that readers cannot lock operators out.
const (
	maxOperators      = 128
	maxReaders        = 128
	maxReadersPerUser = 32
	// maxReaderSnapshots bounds the memory, and the share of the interface's
	// time, that readers can take by asking for a large status.
	maxReaderSnapshots = 2

	maxOperatorRequest = 2 << 20
	maxReaderRequest   = 16 << 10

	ioTimeout      = 5 * time.Second
	requestTimeout = 30 * time.Second
	// closeGrace lets the last replies out when the server closes.
	closeGrace = 200 * time.Millisecond
)

// Server answers clients on behalf of a Handler.
type Server struct {
	handler    Handler
	isOperator func(uid uint32) bool
	snapshots  chan struct{}
	refused    atomic.Uint64

	closed  context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	mu                 sync.Mutex
	listeners          []*net.UnixListener
	operators, readers int
	perReader          map[uint32]int
}

// NewServer returns a server with no sockets yet.
func NewServer(h Handler) *Server {
	s := &Server{
		handler:    h,
		isOperator: isRootOrSelf,
		snapshots:  make(chan struct{}, maxReaderSnapshots),
		perReader:  map[uint32]int{},
	}
	s.closed, s.close = context.WithCancel(context.Background())
	return s
}

// Serve takes over a listener and answers on it in the background.
func (s *Server) Serve(l *net.UnixListener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners = append(s.listeners, l)
	s.running.Go(func() { s.accept(l) })
}

// Refused counts the connections turned away for want of room.
func (s *Server) Refused() uint64 { return s.refused.Load() }

// StopListening removes the sockets, and lets present clients finish.
func (s *Server) StopListening() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.listeners {
		l.Close()
	}
	s.listeners = nil
}

// Close ends every request and waits for the handler's calls to return.
func (s *Server) Close() {
	s.StopListening()
	s.close()
	s.running.Wait()
}

func (s *Server) accept(l *net.UnixListener) {
	for {
		conn, err := l.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // Out of descriptors or memory, which may pass.
			time.Sleep(50 * time.Millisecond)
			continue
		}
		peer, err := credentials(conn)
		if err != nil {
			conn.Close()
			continue
		}
		operator := s.isOperator(peer.Uid)
		if !s.admit(peer.Uid, operator) {
			s.refused.Add(1)
			// A new socket's buffer is empty, so this cannot block.
			_ = json.NewEncoder(conn).Encode(reply{Busy: true, Error: "the daemon has too many clients"})
			conn.Close()
			continue
		}
		s.running.Go(func() {
			defer conn.Close()
			defer s.release(peer.Uid, operator)
			s.converse(conn, operator)
		})
	}
}

func (s *Server) admit(uid uint32, operator bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case operator && s.operators < maxOperators:
		s.operators++
	case !operator && s.readers < maxReaders && s.perReader[uid] < maxReadersPerUser:
		s.readers++
		s.perReader[uid]++
	default:
		return false
	}
	return true
}

func (s *Server) release(uid uint32, operator bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if operator {
		s.operators--
		return
	}
	s.readers--
	if s.perReader[uid]--; s.perReader[uid] == 0 {
		delete(s.perReader, uid)
	}
}

// converse serves one connection.
func (s *Server) converse(conn net.Conn, operator bool) {
	ctx, cancel := context.WithCancel(s.closed)
	defer cancel()
	defer context.AfterFunc(s.closed, func() { time.AfterFunc(closeGrace, func() { conn.Close() }) })()

	_ = conn.SetReadDeadline(time.Now().Add(ioTimeout))
	req, err := readRequest(conn, operator)
	if err != nil {
		respond(conn, nil, err)
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	go func() {
		// Only the request's own newline may still come before the client leaves.
		_, _ = io.CopyN(io.Discard, conn, 2)
		cancel()
	}()

	if req.Op == opMonitor {
		s.monitor(ctx, conn, req.Classes)
		return
	}
	ctx, stop := context.WithTimeout(ctx, requestTimeout)
	defer stop()
	if !operator && req.Op == opStatus {
		select {
		case s.snapshots <- struct{}{}:
			defer func() { <-s.snapshots }()
		case <-ctx.Done():
			return
		}
	}
	result, err := s.dispatch(ctx, req)
	respond(conn, result, err)
}

// readRequest returns a request that the client is entitled to make.
func readRequest(r io.Reader, operator bool) (request, error) {
	limit := int64(maxReaderRequest)
	if operator {
		limit = maxOperatorRequest
	}
	var req request
	switch err := json.NewDecoder(io.LimitReader(r, limit)).Decode(&req); {
	case err != nil:
		return req, fmt.Errorf("the request is malformed, late or longer than %d bytes", limit)
	case req.Version != version:
		return req, errors.New("the daemon is of another version than this program: restart it")
	case !operator && !req.Op.isPublic():
		return req, errors.New("permission denied: only root or the daemon's owner may do this; try sudo")
	}
	return req, nil
}

func (s *Server) dispatch(ctx context.Context, req request) (any, error) {
	switch h := s.handler; req.Op {
	case opStatus:
		return h.Status()
	case opTunables:
		return h.Tunables()
	case opResolve:
		if !req.IP.IsValid() {
			return nil, errors.New("the request names no IP address")
		}
		return h.Resolve(ctx, req.IP, req.AskSA)
	case opMode:
		return h.SetMode(ctx, req.Mode)
	case opSet:
		return h.Set(ctx, req.Settings)
	case opLoad:
		return h.Load(ctx, req.Settings)
	case opReload:
		return h.Reload(ctx)
	case opFlush:
		return nil, h.Flush()
	case opDown:
		return nil, h.Down()
	}
	return nil, errors.New("the daemon does not know this request: restart it to run this version")
}

func respond(conn net.Conn, result any, err error) {
	var r reply
	if err == nil {
		r.Result, err = json.Marshal(result)
	}
	if err != nil {
		r.Error = err.Error()
	}
	_ = conn.SetWriteDeadline(time.Now().Add(ioTimeout))
	_ = json.NewEncoder(conn).Encode(r) // A client that left needs no reply.
}

// monitor streams records. A slow reader, such as a pager, may take as long as
// it likes: the interface skips records rather than wait.
func (s *Server) monitor(ctx context.Context, conn net.Conn, classes []string) {
	records, err := s.handler.Monitor(ctx, classes)
	respond(conn, nil, err)
	if err != nil {
		return
	}
	_ = conn.SetWriteDeadline(time.Time{})
	stream(conn, records)
}

func stream(w io.Writer, records <-chan ipoib.Record) {
	encoder := json.NewEncoder(w)
	for record := range records {
		if encoder.Encode(record) != nil {
			return
		}
	}
}
