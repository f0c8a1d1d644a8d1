package ipoib

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"
)

// Each message may be logged logBurst times in logWindow.
const (
	logBurst  = 10
	logWindow = 10 * time.Second
)

// logHandler shows every record to the monitors, as an event, and passes it to
// the user's log as far as the rate limit allows. Messages are constants, so the
// limits are few whatever the fabric sends.
type logHandler struct {
	slog.Handler
	monitors *monitors
	limits   map[string]*logLimit
}

type logLimit struct {
	since              time.Time
	logged, suppressed int
}

func newLogHandler(user *slog.Logger, ms *monitors) *logHandler {
	h := &logHandler{Handler: slog.DiscardHandler, monitors: ms, limits: map[string]*logLimit{}}
	if user != nil {
		h.Handler = user.Handler()
	}
	return h
}

func (h *logHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return len(h.monitors.list) > 0 || h.Handler.Enabled(ctx, level)
}

func (h *logHandler) Handle(ctx context.Context, r slog.Record) error {
	if h.monitors.want(classEvent) {
		var summary strings.Builder
		summary.WriteString(r.Message)
		r.Attrs(func(a slog.Attr) bool {
			fmt.Fprintf(&summary, ", %s %v", a.Key, a.Value)
			return true
		})
		h.monitors.publish(Record{Time: r.Time, Class: classEvent, Summary: summary.String()})
	}
	if !h.Handler.Enabled(ctx, r.Level) {
		return nil
	}

	limit := h.limits[r.Message]
	if limit == nil {
		limit = &logLimit{}
		h.limits[r.Message] = limit
	}
	if r.Time.Sub(limit.since) >= logWindow {
		limit.since, limit.logged = r.Time, 0
	}
	if limit.logged++; limit.logged > logBurst {
		limit.suppressed++
		return nil
	}
	if limit.suppressed > 0 {
		r.AddAttrs(slog.Int("suppressed", limit.suppressed))
		limit.suppressed = 0
	}
	return h.Handler.Handle(ctx, r)
}
