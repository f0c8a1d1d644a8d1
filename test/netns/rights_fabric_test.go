package netns

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode"
)

// The topology is meetStranger, where the fabric is involved.

func TestForeignPacketsNeverReachTheHost(t *testing.T) {
	onBothUnderlays(t, func(t *testing.T, u underlay) {
		s := meetStranger(t, u)
		// The stranger has two further addresses: one in the subnet, and one outside.
		near, far := u.address(3), netip.MustParseAddr("198.51.100.2")
		if u.ipv6 {
			far = netip.MustParseAddr("2001:db8:1::2")
		}
		s.addAddress("eth0", near)
		s.addAddress("eth0", far)
		s.target.run("ip route add", far, "dev eth0")
		from := func(ip netip.Addr) func(*crafted) { return func(c *crafted) { c.source = ip } }
		otherPartition := func(c *crafted) { c.pkey = 0x8001 }
		otherQKey := func(c *crafted) { c.rest[3]++ }

		qpn, psn := s.connect()
		letter := s.letter("let in")
		ud, rc, req := s.datagram(letter), s.craft(opSendOnly, qpn, letter).at(psn), s.request(s.underlay)
		s.isCounted("from outside", "foreign_source", ud.with(from(far)), rc.with(from(far)), s.request(far).with(from(far)))
		s.isCounted("another partition", "wrong_pkey", ud.with(otherPartition), rc.with(otherPartition), req.with(otherPartition))
		s.isCounted("no partition", "wrong_pkey", ud.with(func(c *crafted) { c.pkey = 0 }))
		s.isCounted("another Q_Key", "wrong_qkey", ud.with(otherQKey), req.with(otherQKey))
		s.isCounted("on another's connection", "unknown_qp", rc.with(from(near)))

		// Nothing else was wrong with them.
		s.target.run("ipoibd sysctl", "soft.allow="+far.String())
		for _, packet := range []crafted{ud, rc, ud.with(from(far))} {
			s.send(packet)
			s.delivers("let in")
		}
	})
}

func TestARequestWithAnothersGIDIsRefused(t *testing.T) {
	const reasonOffset, invalidGID = 10, 12
	onBothUnderlays(t, func(t *testing.T, u underlay) {
		s := meetStranger(t, u)
		s.addAddress("eth0", u.address(3))
		s.isCounted("a false GID", "connections_refused", s.request(u.address(3)))
		if attribute, body := s.awaitAnswer(); attribute != cmREJ || bigEndian.Uint16(body[reasonOffset:]) != invalidGID {
			t.Errorf("the REQ drew message %#x: %x", attribute, body)
		}
		if held := s.target.status().QueuePairs; held != 1 {
			t.Errorf("the daemon has %d queue pairs", held)
		}
		s.connect()
	})
}

// hostileText would clear a terminal, ring it, turn the line round and forge another.
const hostileText = "\x1b[2J\a\u009b\u202e\rlevel=ERROR"

// isInert fails the test if output holds anything that a terminal would act on.
func isInert(t *testing.T, what any, output string) {
	t.Helper()
	if strings.ContainsFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("%v has control characters: %q", what, output)
	}
}

func TestTextFromTheFabricStaysText(t *testing.T) {
	t.Parallel()
	s := meetStranger(t, jumbo, "--set log.level=debug")
	monitor := s.target.spawn("ipoibd monitor --class cm --class event --class data")
	filling := bytes.Repeat([]byte(hostileText), 20)
	eventually(t, func() error {
		for _, attribute := range []int{cmREQ, cmREJ, cmREP} {
			s.send(s.management(cmMessage(attribute, filling)))
		}
		s.send(s.datagram(slices.Concat([]byte{0x08, 0x00, 0, 0}, filling)))
		return expect(strings.Count(monitor.output(), "REP") > 1, "%v shows no REP:\n%s", monitor, monitor.output())
	})
	isInert(t, monitor, monitor.output())
	isInert(t, "the log", s.daemon.log())
}

func TestTextFromUsersStaysText(t *testing.T) {
	t.Parallel()
	a, _ := twoHosts(t, jumbo)
	file := a.path("odd" + hostileText + ".conf")
	must(t, os.WriteFile(file, nil, 0o600))
	d := a.up("--config", verbatim(file))

	for _, command := range [][]any{
		{"up", verbatim(hostileText)},
		{"up ../../ib1"},
		{"up ib1 --underlay", verbatim(hostileText)},
		{"up ib1 --netns", verbatim(hostileText)},
		{"up ib1 --config", verbatim(hostileText)},
		{"up ib1", verbatim("--" + hostileText)},
		{verbatim(hostileText)},
		{"status", verbatim(hostileText)},
		{"mode", verbatim(hostileText)},
		{"resolve", verbatim(hostileText)},
		{"ports", verbatim(hostileText)},
		{"monitor --class", verbatim(hostileText)},
		{"sysctl", verbatim(hostileText + "=1")},
		{"sysctl", verbatim("metrics.listen=" + hostileText)},
	} {
		p := a.try("ipoibd", command)
		if p.exitStatus() == 0 {
			t.Errorf("%q was accepted", words(command))
		}
		isInert(t, fmt.Sprintf("%q", words(command)), p.output())
	}

	must(t, os.WriteFile(file, []byte("net.ipoib.ib0.mode = "+hostileText+"\n"), 0o600))
	d.awaitOutput("is not allowed")
	for _, command := range []string{"status", "sysctl -p"} {
		output := a.try("ipoibd", command).output()
		a.mentions(output, "is not allowed")
		isInert(t, command, output)
	}
	isInert(t, "the log", d.log())
}

func TestAnOddNameStaysAName(t *testing.T) {
	const name, metrics = `"}$(id);'<,&`, "127.0.0.1:9791"
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	b.up()
	a.run("ipoibd up", name, a.usualOptions(), "--set metrics.listen="+metrics)
	t.Cleanup(func() { a.try("ipoibd down") })
	a.ping(b.ip4)
	a.run("ipoibd sysctl", "net.ipoib."+name+".mode=connected")

	if status := a.status(name); status.Name != name || status.Mode != connected || status.Log != logFile(name) {
		t.Errorf("the status is that of %q in %s mode, which logs to %q", status.Name, status.Mode, status.Log)
	}
	a.mentions(a.run("curl -sSf --noproxy *", metrics+"/metrics"), `ipoibd_up{interface="\"}$(id);'<,&"} 1`)
	a.run("ipoibd down", name)
	a.awaitNoProcess()
	log, err := os.ReadFile(logFile(name))
	must(t, err)
	a.mentions(string(log), `interface="\"}$(id);'<,&"`)
}
