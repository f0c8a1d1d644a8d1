package daemon

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	logBacklog = 512
	// logFlushTime bounds the wait, at exit, for a destination that is stuck.
	logFlushTime = 300 * time.Millisecond

	syslogSocket    = "/dev/log"
	systemLogFolder = "/var/log/ipoibd"
)

// Log queues messages for their destination, so that one which blocks never
// stalls the link, and so that a start which fails creates no file.
type Log struct {
	name        string
	level       slog.LevelVar
	lines       chan []byte
	lost        atomic.Uint64
	destination atomic.Pointer[string]
	closing     chan struct{}
	flushed     chan struct{}
}

// NewLog returns an interface's log, which has no destination yet.
func NewLog(name string) *Log {
	return &Log{name: name, lines: make(chan []byte, logBacklog), closing: make(chan struct{}), flushed: make(chan struct{})}
}

// Logger returns a logger that writes key=value lines, with text quoted.
func (l *Log) Logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: &l.level})).With("interface", l.name)
}

// Write queues one line, or counts it as lost.
func (l *Log) Write(line []byte) (int, error) {
	select {
	case l.lines <- bytes.Clone(line):
	default:
		l.lost.Add(1)
	}
	return len(line), nil
}

// Destination says where the log goes, or "" if nowhere so far.
func (l *Log) Destination() string {
	if d := l.destination.Load(); d != nil {
		return *d
	}
	return ""
}

// ToStderr starts to write the log to standard error.
func (l *Log) ToStderr() {
	if stderrIsJournal() {
		l.attach("stderr", writerFunc(func(line []byte) error {
			priority, message := splitLine(line)
			_, err := fmt.Fprintf(os.Stderr, "<%d>%s", priority, message)
			return err
		}))
		return
	}
	l.attach("stderr", os.Stderr)
}

// ToSystem starts to write the log to syslog, or failing that to a file. The
// report of a crash goes there too.
func (l *Log) ToSystem() error {
	if l.toSyslog(syslogSocket) == nil {
		return nil
	}
	return l.toFile(logFolders())
}

func (l *Log) toSyslog(socket string) error {
	w, err := syslog.Dial("unixgram", socket, syslog.LOG_DAEMON, "ipoibd")
	if err != nil {
		return err
	}
	if conn, err := net.DialUnix("unixgram", nil, &net.UnixAddr{Name: socket}); err == nil {
		defer conn.Close()
		if f, err := conn.File(); err == nil {
			defer f.Close()
			_ = debug.SetCrashOutput(f, debug.CrashOptions{})
		}
	}
	send := map[syslog.Priority]func(string) error{
		syslog.LOG_DEBUG: w.Debug, syslog.LOG_INFO: w.Info, syslog.LOG_WARNING: w.Warning, syslog.LOG_ERR: w.Err,
	}
	l.attach("syslog", writerFunc(func(line []byte) error {
		priority, message := splitLine(line)
		return send[priority](string(message))
	}))
	return nil
}

// logFolders lists the places for a log file, best first.
func logFolders() []string {
	folders := []string{systemLogFolder}
	if state := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(state) {
		folders = append(folders, filepath.Join(state, "ipoibd"))
	}
	if home := os.Getenv("HOME"); filepath.IsAbs(home) {
		folders = append(folders, filepath.Join(home, ".local/state/ipoibd"))
	}
	return folders
}

func (l *Log) toFile(folders []string) error {
	for _, folder := range folders {
		if os.MkdirAll(folder, 0o755) != nil {
			continue
		}
		f, err := os.OpenFile(filepath.Join(folder, l.name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0o640)
		if err != nil {
			continue
		}
		_ = debug.SetCrashOutput(f, debug.CrashOptions{})
		// Interfaces of one name in several namespaces share the file.
		pid := fmt.Appendf(nil, " pid=%d\n", os.Getpid())
		l.attach(f.Name(), writerFunc(func(line []byte) error {
			_, err := f.Write(append(bytes.TrimSuffix(line, []byte("\n")), pid...))
			return err
		}))
		return nil
	}
	return errors.New("there is no syslog and no folder to write to, so nothing is logged: set XDG_STATE_HOME, or use --foreground")
}

func (l *Log) attach(destination string, w io.Writer) {
	l.destination.Store(&destination)
	go func() {
		defer close(l.flushed)
		for {
			select {
			case line := <-l.lines:
				_, _ = w.Write(line) // There is nowhere to report a failure.
				if len(l.lines) == 0 && l.lost.Load() > 0 {
					l.Logger().Warn("the log's destination was too slow", "lost_messages", l.lost.Swap(0))
				}
			case <-l.closing:
				for len(l.lines) > 0 {
					_, _ = w.Write(<-l.lines)
				}
				return
			}
		}
	}()
}

// Close writes what is queued, if the destination takes it soon.
func (l *Log) Close() {
	close(l.closing)
	if l.Destination() == "" {
		return
	}
	select {
	case <-l.flushed:
	case <-time.After(logFlushTime):
	}
}

type writerFunc func([]byte) error

func (f writerFunc) Write(line []byte) (int, error) { return len(line), f(line) }

// splitLine takes the time and level off a line, for a destination that keeps
// them by itself.
func splitLine(line []byte) (syslog.Priority, []byte) {
	_, line, _ = bytes.Cut(line, []byte(" level="))
	level, message, _ := bytes.Cut(line, []byte(" "))
	switch string(level) {
	case "DEBUG":
		return syslog.LOG_DEBUG, message
	case "WARN":
		return syslog.LOG_WARNING, message
	case "ERROR":
		return syslog.LOG_ERR, message
	}
	return syslog.LOG_INFO, message
}

// stderrIsJournal makes the test that systemd.exec(5) describes.
func stderrIsJournal() bool {
	var stat syscall.Stat_t
	return syscall.Fstat(syscall.Stderr, &stat) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}
