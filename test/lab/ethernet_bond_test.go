//go:build lab

package lab

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
)

// testBond has a bond over the ports of iblab1, which it prefers, and iblab2.
func testBond(t *testing.T, linux *machine) {
	bond := numbered(2)
	bond.link = "bond0"
	bond.addNamespace(t)

	t.Run("TUN", func(t *testing.T) {
		member := bond.addDaemon(t, "tun0", "--device iblab1")
		bond.ip(t, "link add bond0 type bond mode active-backup\nlink set tun0 down\nlink set tun0 master bond0")
		defer bond.ip(t, "link delete bond0")
		wantPhrases(t, strings.Join(member.status(t).Warnings, "\n"), "bond", "--ethernet")
		eventually(t, "the log to say so", func() bool { return strings.Count(member.log(t), "--ethernet") == 1 })
	})

	first, second := bond.addDaemon(t, "ib1", "--ethernet --device iblab1"), bond.addDaemon(t, "ib2", "--ethernet --device iblab2")
	for _, failOverMAC := range []string{"active", "none"} {
		t.Run("fail_over_mac="+failOverMAC, func(t *testing.T) {
			bond.ip(t, `link add bond0 mtu 2044 type bond mode active-backup miimon 100 fail_over_mac %s
				link set ib1 down
				link set ib2 down
				link set ib1 master bond0
				link set ib2 master bond0
				link set bond0 type bond primary ib1
				address add %s/24 dev bond0
				address add %s/64 dev bond0 nodad
				link set bond0 up`, failOverMAC, bond.v4, bond.v6)
			defer bond.ip(t, "link delete bond0")
			if testFailover(t, bond, linux); failOverMAC == "active" {
				return // The rest is the same either way.
			}

			if first.run(t, "ipoibd mode ib1 connected"); first.status(t).MTU != 2044 {
				t.Errorf("a switch took the member's MTU to %d", first.status(t).MTU)
			}
			bond.ip(t, "link set bond0 mtu 65520")
			bond.transfer(t, linux, linux.v6)
			if first.run(t, "ipoibd mode ib1 datagram; ipoibd restart ib1"); first.status(t).MTU != 65520 || second.status(t).MTU != 65520 {
				t.Errorf("the members' MTUs are %d and %d, and not the bond's", first.status(t).MTU, second.status(t).MTU)
			}
			bond.transfer(t, linux, linux.v4)
		})
	}
	if first.run(t, "ipoibd mode ib1 %s", ipoib.Connected); first.status(t).MTU != 65520 {
		t.Errorf("the bond has left its member an MTU of %d", first.status(t).MTU)
	}
}

func testFailover(t *testing.T, bond, linux *machine) {
	var inboxes []inbox
	for _, ip := range append(bond.addresses(), "239.1.2.4", "ff05::1:4") {
		in := bond.listen(t, ip)
		defer in.Close()
		linux.awaitDelivery(t, in, smallDatagram)
		inboxes = append(inboxes, in)
	}
	echoes := []func(){linux.echoWith(t, bond, bond.v4), bond.echoWith(t, linux, linux.v6)}
	recovers := func(after string, since time.Time) {
		t.Helper()
		for _, in := range inboxes {
			eventually(t, fmt.Sprint(in.address, " after ", after), func() bool {
				return in.got(linux.post(t, in.address, smallDatagram), tryTime/5)
			})
		}
		took := time.Since(since)
		if t.Logf("Linux followed %s in %v", after, took); took > 2*time.Second {
			t.Error("that is more than 2 s")
		}
		for _, echo := range echoes {
			echo()
		}
	}

	check(t, os.WriteFile("/proc/iblab/control", []byte("down 1\n"), 0))
	recovers("the failover", time.Now())
	Shell(t, "labctl port 1 up")
	eventually(t, "the bond to fail back", func() bool {
		return strings.Contains(bond.run(t, "ip -details link show bond0"), "active_slave ib1")
	})
	recovers("the failback", time.Now())
}

// echoWith opens a TCP connection to a machine. The function that it returns has a
// message go there and back.
func (m *machine) echoWith(t *testing.T, to *machine, ip string) (echo func()) {
	var listener *net.TCPListener
	to.inside(t, func() (err error) {
		listener, err = net.ListenTCP("tcp", nil)
		return err
	})
	defer listener.Close()
	var near net.Conn
	m.inside(t, func() (err error) { // bound to no device, so that it outlasts one
		near, err = net.DialTimeout("tcp", net.JoinHostPort(ip, fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)), patience)
		return err
	})
	far := must(listener.Accept())
	t.Cleanup(func() { near.Close(); far.Close() })
	return func() {
		t.Helper()
		for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
			message := make([]byte, 10000)
			must(ends[0].Write(message))
			check(t, ends[1].SetDeadline(time.Now().Add(patience)))
			_, err := io.ReadFull(ends[1], message)
			check(t, err)
		}
	}
}
