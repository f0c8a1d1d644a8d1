package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"log/syslog"
	"strings"
	"sync"
	"time"
)

// message is one formatted log record. Its time and level stay apart from its
// text, since syslog and the journal keep them by themselves.
type message struct {
	time  time.Time
	level slog.Level
	text  string
}

// line returns the message as slog.TextHandler would write it.
func (m message) line() string {
	return fmt.Sprintf("time=%s level=%v %s", m.time.Format("2006-01-02T15:04:05.000Z07:00"), m.level, m.text)
}

func (m message) priority() syslog.Priority {
	switch {
	case m.level >= slog.LevelError:
		return syslog.LOG_ERR
	case m.level >= slog.LevelWarn:
		return syslog.LOG_WARNING
	case m.level >= slog.LevelInfo:
		return syslog.LOG_INFO
	}
	return syslog.LOG_DEBUG
}

// logHandler is the slog.Handler of a Log. It has a slog.TextHandler format each
// record into a buffer, and queues the result.
type logHandler struct {
	slog.Handler
	log *Log
	// buffer is shared with the handlers that WithAttrs and WithGroup derive.
	buffer *logBuffer
}

type logBuffer struct {
	sync.Mutex
	strings.Builder
}

func newLogHandler(l *Log) logHandler {
	omitLevel := func(_ []string, a slog.Attr) slog.Attr {
		if _, isLevel := a.Value.Any().(slog.Level); isLevel && a.Key == slog.LevelKey {
			return slog.Attr{}
		}
		return a
	}
	buffer := new(logBuffer)
	return logHandler{slog.NewTextHandler(buffer, &slog.HandlerOptions{Level: &l.level, ReplaceAttr: omitLevel}), l, buffer}
}

func (h logHandler) Handle(ctx context.Context, r slog.Record) error {
	h.buffer.Lock()
	defer h.buffer.Unlock()
	defer h.buffer.Reset()
	at := r.Time
	r.Time = time.Time{} // A TextHandler leaves out the zero time.
	if err := h.Handler.Handle(ctx, r); err != nil {
		return err
	}
	h.log.enqueue(message{at, r.Level, strings.TrimSuffix(h.buffer.String(), "\n")})
	return nil
}

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return logHandler{h.Handler.WithAttrs(attrs), h.log, h.buffer}
}

func (h logHandler) WithGroup(name string) slog.Handler {
	return logHandler{h.Handler.WithGroup(name), h.log, h.buffer}
}
