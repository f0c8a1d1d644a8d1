package daemon

import (
	"net"
	"os"
	"strings"
	"time"
)

// Notify sends assignments such as READY=1 to the service manager, if there is
// one, as sd_notify(3) does.
func Notify(assignments ...string) error {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return nil
	}
	conn, err := net.DialUnix("unixgram", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	defer conn.Close()
	var message strings.Builder
	for _, a := range assignments {
		message.WriteString(strings.ReplaceAll(a, "\n", " ") + "\n")
	}
	_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
	_, err = conn.Write([]byte(message.String()))
	return err
}
