package netns

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"ipoibd/test/promises"
)

// A release's commands against its own daemon say what is right. With today's
// commands, today's daemon or both, a script must see all of that again.
func TestPromisedCommandsMeetEitherDaemon(t *testing.T) {
	promises.Each(t, func(t *testing.T, release promises.Release) {
		old := programsOf(t, release).Daemon()
		promised := observeCommands(t, old, old)
		t.Logf("the release promises %d things", len(promised))
		for title, binaries := range map[string][2]string{
			"old-commands-new-daemon": {old, raceBinary()},
			"new-commands-old-daemon": {plainBinary(), old},
			"new-commands-new-daemon": {plainBinary(), raceBinary()},
		} {
			t.Run(title, func(t *testing.T) {
				t.Parallel()
				seen := observeCommands(t, binaries[0], binaries[1])
				for _, fact := range slices.Sorted(maps.Keys(promised)) {
					if !seen[fact] {
						t.Errorf("no longer true: %s", fact)
					}
				}
			})
		}
	})
}

// observer runs commands on a host, and records what a script could rely on.
type observer struct {
	*host
	facts map[string]bool
	steps int
}

// exits runs an ipoibd command line and records its exit status. It returns the
// output, and a function that records more about this step.
func (o *observer) exits(line string) (output string, record func(format string, args ...any)) {
	o.t.Helper()
	o.steps++
	title := fmt.Sprintf("step %02d, `ipoibd %s`, ", o.steps, line)
	record = func(format string, args ...any) { o.facts[title+fmt.Sprintf(format, args...)] = true }
	p := o.try("ipoibd", line)
	record("exits with %d", p.exitStatus())
	return p.stdout.String(), record
}

// prints also records each line of output.
func (o *observer) prints(line string) {
	o.t.Helper()
	output, record := o.exits(line)
	for printed := range strings.Lines(output) {
		record("prints %q", printed)
	}
}

// printsJSON also records each field with its type, and the values of those named.
func (o *observer) printsJSON(line string, fixed ...string) {
	o.t.Helper()
	output, record := o.exits(line)
	describeJSON("", decode[any](o.t, output), fixed, record)
}

func describeJSON(path string, value any, fixed []string, record func(string, ...any)) {
	record("has %s, a %T", path, value)
	if slices.Contains(fixed, path) {
		record("has %s = %v", path, value)
	}
	switch value := value.(type) {
	case map[string]any:
		for name, field := range value {
			describeJSON(path+"."+name, field, fixed, record)
		}
	case []any:
		for _, element := range value {
			describeJSON(path+"[]", element, fixed, record)
		}
	}
}

// observeCommands takes a daemon through its life, from a saved file to `down`.
func observeCommands(t *testing.T, commands, daemonBinary string) map[string]bool {
	a, b := twoHosts(t, jumbo)
	a.command = commands
	o := &observer{host: a, facts: map[string]bool{}}
	for _, line := range []string{"status", "mode", "down", "flush", "", "sttus", "up", "up ib0 --mode fast", "up ib0 --underlay eth9", "ports", "--version"} {
		o.exits(line)
	}

	const saved = "net.ipoib.default.neigh.retrans_time = 300ms\nnet.ipoib.ib0.mtu = 9000\nnet.ipoib.ib0.metrics.listen = " + promisedMetrics + "\n"
	a.saveTunables(saved)
	d := a.serve(daemonBinary, "ib0", a.usualOptions()).ready()
	b.upWith(daemonBinary)
	o.observeLink(b)
	o.observeTunables()
	o.observeMonitor(b)
	o.observeMetrics()

	a.saveTunables(saved + "net.ipoib.ib0.send_queue_size = 64\n")
	eventually(t, func() error { return expect(a.status().NeedsRestart != nil, "no tunable waits for a restart") })
	a.saveTunables("net.ipoib.ib0.mode = fast\n")
	eventually(t, func() error { return expect(a.status().ConfigError != "", "the bad file was not refused") })
	o.printsJSON("status --json", ".needs_restart[]")
	o.exits("sysctl -p")

	o.exits("down ib0")
	o.facts[fmt.Sprint("after down the daemon exits with ", d.exit())] = true
	o.exits("status ib0")
	return o.facts
}

func (o *observer) observeLink(far *host) {
	eventually(o.t, o.reaches(far.ip4))
	for _, mode := range []string{"connected", "datagram"} {
		o.printsJSON("mode ib0 --json "+mode, ".mode", ".mtu")
		o.prints("mode")
		o.printsJSON("status --json", ".name", ".mode", ".up", ".mtu", ".datagram_mtu", ".max_mtu", ".pkey", ".accepts_from",
			".port.adapter", ".port.link_layer", ".port.gid", ".peers[].transport", ".peers[].mtu", ".peers[].ipoibd")
	}
	o.exits("flush")
	for _, ip := range []any{far.ip6, far.ip6, o.ip4} {
		o.printsJSON(fmt.Sprint("resolve --json ", ip), ".ip", ".gid", ".source", ".path.mtu", ".path.pkey")
	}
	for _, line := range []string{
		"status", "status ib9", "mode fast", "mode ib9 connected", "resolve 10.0.0.2", "resolve 10.0.0.99", "resolve --sa 10.0.0.2",
		"resolve nonsense", "monitor --class nonsense", "up ib0 --underlay eth0",
	} {
		o.exits(line)
	}
}

func (o *observer) observeTunables() {
	for _, line := range []string{
		"-a", "-aN", "-n mtu", "net.ipoib.ib0.cm", "-w cm.idle_timeout=90 peer_queue_bytes=1M", "net.ipoib.default.mode=connected",
		"-q mode=datagram", "-e nonsense=1", "nonsense", "mtu=1", "pkey=0x8001", "mtu=2000 soft.peers=2001:db8::2", "-p", "-a",
	} {
		o.prints("sysctl " + line)
	}
	o.printsJSON("sysctl -a --json")
}

func (o *observer) observeMonitor(far *host) {
	monitor := o.spawn("ipoibd monitor --json")
	monitor.awaitOutput("monitoring ib0")
	o.awaitTransport(far.ip4, "UD")
	o.setMode(connected)
	monitor.awaitOutput("RTU")
	monitor.signal(syscall.SIGINT)
	record := func(format string, args ...any) { o.facts["monitor "+fmt.Sprintf(format, args...)] = true }
	record("exits with %d", monitor.wait().exitStatus())
	for line := range strings.Lines(monitor.stdout.String()) {
		if r := decode[map[string]any](o.t, line); r["class"] == "cm" {
			describeJSON("", r, []string{".class", ".direction"}, record)
		}
	}
}

const promisedMetrics = "127.0.0.1:9791"

// observeMetrics records the daemon's own series, with their types and labels.
func (o *observer) observeMetrics() {
	page := o.run("curl -sSf --noproxy *", "http://"+promisedMetrics+"/metrics")
	page = regexp.MustCompile(`version="[^"]*"`).ReplaceAllString(page, "version")
	series := regexp.MustCompile(`(?m)^(# TYPE ipoibd_.*|ipoibd_.*\})`).FindAllString(page, -1)
	must(o.t, expect(len(series) > 0, "no metrics in:\n%s", page))
	for _, s := range series {
		o.facts["the metrics have "+s] = true
	}
}
