// Package control is the daemon's local API and its client.
//
// A daemon listens on an abstract Unix socket, which belongs to one network
// namespace and vanishes with its process. A connection carries one request and
// one reply, each a line of JSON; after the reply to "monitor", records follow.
// Each side checks the other's credentials.
package control

import (
	"context"
	"encoding/json"
	"net/netip"

	"ipoibd/internal/tunable"
	"ipoibd/ipoib"
)

// version changes when an older peer would misread a message.
const version = 1

// Handler does what clients ask. Its methods are called concurrently, and their
// contexts end when the client leaves.
type Handler interface {
	Status() (Status, error)
	Tunables() ([]tunable.Setting, error)
	Resolve(ctx context.Context, ip netip.Addr, askSA bool) (ipoib.Resolution, error)

	SetMode(context.Context, ipoib.Mode) (ipoib.Switch, error)
	// Set applies all the settings or none.
	Set(context.Context, []tunable.Setting) (Change, error)
	// Load is Set for the contents of a file: what needs a restart is reported
	// and does not hold back the rest.
	Load(context.Context, []tunable.Setting) (Change, error)
	// Reload is Load for the daemon's own file.
	Reload(context.Context) (Change, error)
	Flush() error
	Monitor(ctx context.Context, classes []string) (<-chan ipoib.Record, error)
	// Down returns when the interface is gone.
	Down() error
}

// Status describes an interface and the daemon behind it.
type Status struct {
	ipoib.Status
	// Netns is the namespace that the interface was put in, if any.
	Netns       string `json:"netns,omitempty"`
	PID         int    `json:"pid"`
	Version     string `json:"version"`
	Goroutines  int    `json:"goroutines"`
	Descriptors int    `json:"descriptors"`
	// Log is "stderr", "syslog" or a file's path, and empty while there is none.
	Log    string `json:"log"`
	Config string `json:"config"`
	// ConfigError says why the file, as last saved, was not applied.
	ConfigError string `json:"config_error,omitempty"`
	// NeedsRestart lists the saved tunables that wait for the next start.
	NeedsRestart []string `json:"needs_restart,omitempty"`
}

// Change is the outcome of setting tunables.
type Change struct {
	// Applied holds the settings that are now in force.
	Applied []tunable.Setting `json:"applied"`
	// Notices are for the operator to read.
	Notices []string `json:"notices,omitempty"`
}

type operation string

const (
	opStatus   operation = "status"
	opTunables operation = "tunables"
	opResolve  operation = "resolve"
	opMode     operation = "mode"
	opSet      operation = "set"
	opLoad     operation = "load"
	opReload   operation = "reload"
	opFlush    operation = "flush"
	opMonitor  operation = "monitor"
	opDown     operation = "down"
)

// isPublic reports whether any local user may ask for the operation.
func (op operation) isPublic() bool { return op == opStatus || op == opTunables || op == opResolve }

type request struct {
	Version  int               `json:"version"`
	Op       operation         `json:"op"`
	Mode     ipoib.Mode        `json:"mode,omitempty"`
	Settings []tunable.Setting `json:"settings,omitempty"`
	IP       netip.Addr        `json:"ip,omitzero"`
	AskSA    bool              `json:"sa,omitempty"`
	Classes  []string          `json:"classes,omitempty"`
}

type reply struct {
	Result json.RawMessage `json:"result,omitempty"`
	Error  string          `json:"error,omitempty"`
	// Busy says that the request was not read, and may be sent again.
	Busy bool `json:"busy,omitempty"`
}
