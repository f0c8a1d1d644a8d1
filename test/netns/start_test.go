package netns

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"ipoibd/ipoib"
)

const (
	exitFailed = 1
	exitMisuse = 2
)

// refused checks that a command failed with one line, which has the phrases.
func (p *process) refused(status int, phrases ...any) {
	h := p.host
	h.t.Helper()
	message := p.stderr.String()
	if p.exitStatus() != status || p.stdout.String() != "" || strings.Count(message, "\n") != 1 {
		h.t.Errorf("%v: want exit status %d and one line on standard error, got %d and:\n%s", p, status, p.exitStatus(), p.output())
	}
	h.mentions(message, phrases...)
}

// traces is all that a daemon could leave on a host.
func (h *host) traces() string {
	h.t.Helper()
	return fmt.Sprint(h.run("ip -brief address"), h.run("ip maddress"), h.run("ss -Hlnux"), "processes: ", h.processes())
}

// The topology is twoHosts, of which only a is used.
func TestAFailedStartSaysWhyAndLeavesNothing(t *testing.T) {
	t.Parallel()
	const name = "refused0" // No other test writes a log of this name.
	withoutTUN := []any{"unshare --mount sh -ec", verbatim(`mount -t tmpfs tmpfs /dev/net; exec "$@"`), "sh"}

	for _, c := range []struct {
		title         string
		prepare       func(*host)
		prefix        any
		options       string
		status        int
		cause, remedy string
	}{
		{title: "no privilege", prefix: "setpriv --bounding-set=-all --inh-caps=-all", options: "--underlay eth0",
			status: exitFailed, cause: "not permitted", remedy: "CAP_NET_ADMIN"},
		{title: "no TUN device", prefix: withoutTUN, options: "--underlay eth0",
			status: exitFailed, cause: "/dev/net/tun", remedy: "modprobe tun"},
		{title: "name taken", prepare: func(h *host) { h.run("ip link add", name, "type bridge") }, options: "--underlay eth0",
			status: exitFailed, cause: "already exists", remedy: "another name"},
		{title: "UDP port taken", prepare: func(h *host) { h.listenUDP(netip.AddrPortFrom(h.underlay, 4791)) }, options: "--underlay eth0",
			status: exitFailed, cause: "4791", remedy: "address of its own"},
		{title: "unknown underlay", options: "--underlay eht0",
			status: exitFailed, cause: "eht0", remedy: "ip -brief address"},
		{title: "foreign underlay address", options: "--underlay 192.0.2.99",
			status: exitFailed, cause: "192.0.2.99", remedy: "ip address add"},
		{title: "unknown namespace", options: "--underlay eth0 --netns nowhere",
			status: exitFailed, cause: "nowhere", remedy: "ip netns"},
		{title: "peer of the wrong family", options: "--underlay eth0 --peer 2001:db8::2",
			status: exitFailed, cause: "2001:db8::2", remedy: "IPv4 address"},
		{title: "underlay down", prepare: func(h *host) { h.run("ip link set eth0 down") }, options: "--underlay eth0 --timeout 200ms",
			status: exitFailed, cause: "underlay eth0", remedy: "must be up"},
		{title: "bad tunable file", prepare: func(h *host) { h.saveTunables("net.ipoib.default.mode = fast\n") }, options: "--underlay eth0",
			status: exitFailed, cause: "ipoibd.conf:1", remedy: "connected"},
		{title: "misspelt mode", options: "--underlay eth0 --mode conected",
			status: exitMisuse, cause: "conected", remedy: "connected"},
	} {
		t.Run(c.title, func(t *testing.T) {
			t.Parallel()
			a, _ := twoHosts(t, jumbo)
			a.saveTunables("")
			if c.prepare != nil {
				c.prepare(a)
			}
			if c.prefix == nil {
				c.prefix = ""
			}
			before := a.traces()
			for _, how := range []string{"", "--foreground"} {
				a.try(c.prefix, "ipoibd up", name, how, c.options, "--config", verbatim(a.tunableFile())).refused(c.status, c.cause, c.remedy)
				if after := a.traces(); after != before {
					t.Errorf("the host had:\n%s\nand now has:\n%s", before, after)
				}
			}
			if _, err := os.Stat(logFile(name)); err == nil {
				t.Errorf("%s was left behind", logFile(name))
			}
		})
	}
}

func TestCommandsSayThatNoDaemonRuns(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	b.up() // Another namespace's daemon is not a's.
	for _, command := range []string{"down", "mode", "mode connected", "status", "status ib0", "sysctl -a", "resolve 10.0.0.2", "flush", "monitor"} {
		a.try("ipoibd", command).refused(exitFailed, "no daemon is running", "ipoibd up")
	}
}

func TestMistakesLeaveARunningDaemonAlone(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b})
	a.try("ipoibd mode conected").refused(exitMisuse, "conected", "connected")
	a.try("ipoibd mode ib1 connected").refused(exitFailed, "ib1", "ib0")
	a.try("ipoibd up ib0 --underlay eth0").refused(exitFailed, "ib0", "already")
	a.awaitMode(datagram)
	a.ping(b.ip4)
}

func (h *host) awaitMode(want ipoib.Mode) {
	h.t.Helper()
	eventually(h.t, func() error {
		got := h.run("ipoibd mode")
		return expect(got == string(want)+"\n", "%s: `ipoibd mode` prints %q, want %s", h.name, got, want)
	})
}

// One host with nothing but lo, and that down as in a fresh namespace.
func TestBareUpNeedsNoHardware(t *testing.T) {
	t.Parallel()
	h := newHost(t, "alone")
	h.run("ip link set lo down")
	h.mentions(h.detach(), "ib0 is up: datagram mode", "--underlay")
	if sockets := h.run("ss -Hlnu"); !strings.Contains(sockets, " 127.") || strings.Contains(sockets, "0.0.0.0:4791") {
		t.Errorf("want a socket on a loopback address, and none on the wildcard:\n%s", sockets)
	}
	h.awaitMode(datagram)

	h.setMode(connected)
	if mtu := h.mtu(); mtu != connectedMTU {
		t.Errorf("the MTU is %d once the switch has returned", mtu)
	}
	h.awaitMode(connected)
	h.mentions(h.run("ipoibd status"), "ib0: up, connected mode", "embedded adapter on lo")

	h.run("ipoibd down")
	if h.link("ib0") != nil || h.run("ss -Hlnu") != "" {
		t.Errorf("`down` returned, but the host still has:\n%s", h.traces())
	}
	h.awaitNoProcess()
}

// The topology is twoHosts. Each round restarts b, so a's entry for it is stale.
func TestAPingTheMomentUpReturnsIsAnswered(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		a.up("--mode", mode)
		b.saveTunables("")
		for _, ip := range a.ips() {
			b.detach(b.usualOptions(), "--mode", mode, "--config", verbatim(b.tunableFile()))
			b.ping(ip)
			b.run("ipoibd down")
		}
		for _, ip := range b.ips() {
			b.detach(b.usualOptions(), "--mode", mode, "--config", verbatim(b.tunableFile()))
			a.ping(ip)
			b.run("ipoibd down")
		}
	})
}

// The topology is twoHosts.
func TestAddressesFromIPWork(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	for _, h := range []*host{a, b} {
		h.serve(raceBinary(), "ib0", "--underlay", h.underlay).ready()
		h.addAddress("ib0", h.ip4)
		h.addAddress("ib0", h.ip6)
	}
	for _, ip := range b.ips() {
		a.ping(ip)
	}
}

// The topology is twoHosts.
func TestSavingTheFileAppliesIt(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	a.saveTunables("net.ipoib.ib0.mode = connected\n")
	d := upAll([]*host{a, b})[0]
	a.awaitTransport(b.ip4, "RC")
	traffic := a.startFlow(steady, b.ip4, b)

	a.saveTunables("net.ipoib.ib0.mode = datagram\n")
	a.awaitTransport(b.ip4, "UD")

	// Editors save by renaming a new file over the old.
	must(t, os.WriteFile(a.path("new"), []byte("net.ipoib.default.mode = connected\nnet.ipoib.ib0.mode = connected\n"), 0o600))
	must(t, os.Rename(a.path("new"), a.tunableFile()))
	a.awaitTransport(b.ip4, "RC")

	b.saveTunables("net.ipoib.ib0.cm.accept = 0\n")
	a.awaitTransport(b.ip4, "UD")
	eventually(t, func() error {
		p := a.peer(b.ip4)
		return expect(strings.Contains(p.Reason, "cm.accept"), "status gives the reason %q", p.Reason)
	})
	b.saveTunables("net.ipoib.ib0.cm.accept = 1\n")
	a.awaitTransport(b.ip4, "RC")

	// One bad line holds back the whole file.
	a.saveTunables("net.ipoib.ib0.mode = datagram\nnet.ipoib.ib0.cm.acept = 0\n")
	d.awaitOutput("tunable file not applied")
	a.mentions(a.status().ConfigError, "ipoibd.conf:2", "cm.accept")
	a.awaitMode(connected)

	// A save applies the keys that changed, and SIGHUP applies them all.
	a.setMode(datagram)
	a.saveTunables("net.ipoib.ib0.mode = connected\nnet.ipoib.ib0.mtu = 4000\n")
	a.awaitMTU(4000)
	a.awaitMode(datagram)
	d.signal(syscall.SIGHUP)
	a.awaitMode(connected)

	traffic.arrivesPerfectly()
}
