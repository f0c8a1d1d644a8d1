package daemon

import (
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// Notify sends assignments such as READY=1 to the service manager, if there is
// one, as sd_notify(3) does.
func Notify(assignments ...string) error {
	var message strings.Builder
	for _, a := range assignments {
		message.WriteString(strings.ReplaceAll(a, "\n", " ") + "\n")
	}
	_, err := systemd.SdNotify(false, message.String())
	return err
}

// feedWatchdog tells the service manager of the packet loop's turns, if it has
// asked for that. A hung daemon keeps its carrier, so only its death frees the host.
func (d *Daemon) feedWatchdog() {
	limit, err := systemd.SdWatchdogEnabled(false)
	if err != nil || limit == 0 {
		return
	}
	const feedsPerLimit = 4
	for d.iface.Ping() == nil {
		_ = Notify(systemd.SdNotifyWatchdog) // The manager's own timer reports a failure.
		select {
		case <-d.iface.Done():
		case <-time.After(limit / feedsPerLimit):
		}
	}
}
