package daemon

import (
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"
	"time"
)

func keepCrashesOnStderr(t *testing.T) {
	t.Cleanup(func() { must(t, debug.SetCrashOutput(nil, debug.CrashOptions{})) })
}

// listenDatagrams returns a socket's path, and a function that reads from it.
func listenDatagrams(t *testing.T) (string, func() string) {
	path := filepath.Join(t.TempDir(), "s")
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetReadDeadline(time.Now().Add(10*time.Second)))
	return path, func() string {
		b := make([]byte, 4096)
		n, err := conn.Read(b)
		must(t, err)
		return string(b[:n])
	}
}

func TestLogFallsBackToAFolderThatWorks(t *testing.T) {
	keepCrashesOnStderr(t)
	folder := t.TempDir()
	l := NewLog("ib0")
	l.Logger().Info("early", "peer", "two\nlines\x1b")
	must(t, l.toFile([]string{os.DevNull + "/no", folder}))
	l.Close()
	<-l.flushed
	text, err := os.ReadFile(filepath.Join(folder, "ib0.log"))
	must(t, err)
	if !strings.Contains(string(text), `msg=early interface=ib0 peer="two\nlines\x1b" pid=`) || l.Destination() != folder+"/ib0.log" {
		t.Errorf("%s holds %q", l.Destination(), text)
	}
}

func TestLinesAreThoseOfATextHandler(t *testing.T) {
	l := NewLog("ib0")
	var want strings.Builder
	record := slog.NewRecord(time.Date(2026, 1, 2, 3, 4, 5, 678900000, time.UTC), slog.LevelWarn, "a level=ERROR b", 0)
	record.Add("level", 3, "time", "soon")
	for _, h := range []slog.Handler{newLogHandler(l), slog.NewTextHandler(&want, nil)} {
		must(t, h.WithAttrs([]slog.Attr{slog.Int("n", 1)}).WithGroup("peer").Handle(t.Context(), record))
	}
	if got := (<-l.messages).line() + "\n"; got != want.String() {
		t.Errorf("got %q, want %q", got, want.String())
	}
}

func TestSyslogGetsThePriority(t *testing.T) {
	keepCrashesOnStderr(t)
	path, read := listenDatagrams(t)
	l := NewLog("ib0")
	defer l.Close()
	must(t, l.toSyslog(path))
	l.Logger().Warn("careful")
	if got := read(); !strings.HasPrefix(got, "<28>") || !strings.HasSuffix(got, "]: msg=careful interface=ib0\n") {
		t.Errorf("got %q", got)
	}
}

func TestAStuckDestinationBlocksNobody(t *testing.T) {
	lines := make(chan string)
	l := NewLog("ib0")
	defer l.Close()
	for range logBacklog + 5 {
		l.Logger().Info("again")
	}
	l.attach("test", func(m message) { lines <- m.text })
	for range logBacklog {
		<-lines
	}
	if got := <-lines; !strings.Contains(got, "lost_messages=5") {
		t.Errorf("got %q", got)
	}
}

func TestNotifyKeepsAStatusToOneLine(t *testing.T) {
	path, read := listenDatagrams(t)
	t.Setenv("NOTIFY_SOCKET", path)
	must(t, Notify("STATUS=waiting\nREADY=1"))
	if got := read(); got != "STATUS=waiting READY=1\n" {
		t.Errorf("got %q", got)
	}
}
