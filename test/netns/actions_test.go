package netns

import (
	"strings"
	"syscall"
	"testing"

	"ipoibd/ipoib"
)

// The topology is twoHosts throughout this file, and things are done to a.

// talkAgain waits until the hosts reach each other as before.
func talkAgain(a, b *host, mode ipoib.Mode) {
	a.t.Helper()
	for family := range a.ips() {
		eventually(a.t, a.reaches(b.ips()[family]))
		eventually(a.t, b.reaches(a.ips()[family]))
	}
	eventually(a.t, b.reaches(a.linkLocal().WithZone("ib0")))
	a.awaitTransport(b.ip4, transportOf(mode))
	b.awaitTransport(a.ip4, transportOf(mode))
}

func TestDaemonFollowsLinkDownAndUp(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		d := upAll([]*host{a, b}, "--mode", mode)[0]
		talkAgain(a, b, mode)

		a.run("ip link set ib0 down")
		a.mentions(a.awaitUp(false).Waiting, "ip link set ib0 up")
		a.awaitQueuePairs(1)
		d.staysIdle()

		a.run("ip link set ib0 up")
		a.awaitUp(true)
		// The kernel has dropped the IPv6 addresses, and the daemon brings them back.
		talkAgain(a, b, mode)
	})
}

func TestLinkLocalReturnsAfterADownThatTheDaemonMissed(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	d := upAll([]*host{a, b})[0]
	before := a.linkLocal()

	d.signal(syscall.SIGSTOP)
	a.run("ip link set ib0 down")
	a.run("ip link set ib0 up")
	d.signal(syscall.SIGCONT)
	if after := a.linkLocal(); after != before {
		t.Errorf("the link-local address went from %v to %v", before, after)
	}
	eventually(t, b.reaches(before.WithZone("ib0")))
}

func TestDaemonFollowsAFlushOfAddresses(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	d := a.up()
	b.up("--set neigh.retrans_time=300ms")

	a.run("ip address flush dev ib0")
	eventually(t, func() error {
		left := a.status().Addresses
		return expect(len(left) == 0, "status still has %v", left)
	})
	d.staysIdle()
	b.run("ipoibd flush")
	for _, ip := range a.ips() {
		b.pingFails(ip, unreachable(ip))
		a.addAddress("ib0", ip)
		eventually(t, b.reaches(ip))
	}
}

func TestDaemonFollowsItsUnderlay(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		// IPv6 has the harder time: its address and groups go with the link.
		u := underlay{mtu: jumbo.mtu, ipv6: mode == connected}
		a, b := twoHosts(t, u)
		d := upAll([]*host{a, b}, "--mode", mode)[0]
		talkAgain(a, b, mode)

		for _, fault := range []struct {
			on      *host
			command string
		}{{a, "ip link set eth0 down"}, {b, "ip link set eth0 down"}, {a, "ip address flush dev eth0 scope global"}} {
			fault.on.run(fault.command)
			a.mentions(a.awaitUp(false).Waiting, "underlay eth0")
			a.mentions(a.run("ip link show ib0"), "NO-CARRIER")
			d.staysIdle()

			fault.on.run("ip link set eth0 up")
			fault.on.run("ip address replace", subnetOf(fault.on.underlay), "dev eth0")
			a.awaitUp(true)
			b.awaitUp(true)
			talkAgain(a, b, mode)
		}
	})
}

func TestDaemonExitsWithOneLineWhenALinkIsDeleted(t *testing.T) {
	t.Parallel()
	for _, device := range []string{"ib0", "eth0"} {
		t.Run(device, func(t *testing.T) {
			t.Parallel()
			a, b := twoHosts(t, jumbo)
			d := a.up("--mode connected")
			b.up().endSeen = device == "eth0" // A veth takes its peer with it.
			a.awaitTransport(b.ip4, "RC")

			a.run("ip link delete", device)
			if status := d.exit(); status != exitFailed {
				t.Errorf("the exit status is %d", status)
			}
			lines := strings.Split(strings.TrimSpace(d.log()), "\n")
			a.mentions(lines[len(lines)-1], device, "deleted")
			if strings.Count(d.log(), "deleted") != 1 || a.link("ib0") != nil {
				t.Errorf("want one such line, and no ib0; the host has:\n%s", a.traces())
			}
		})
	}
}

func TestDaemonEndsWithItsNamespace(t *testing.T) {
	t.Parallel()
	a, _ := twoHosts(t, jumbo)
	d := a.up()
	outside(t).run("ip netns delete", a.namespace)
	d.exit()
	a.mentions(d.log(), "namespace")
}
