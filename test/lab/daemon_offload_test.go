//go:build lab

package lab

import (
	"strings"
	"testing"

	"ipoibd/ipoib"
)

// TestDaemonOffloads has a daemon send TCP of datagram mode's MSS to another, and to Linux.
func TestDaemonOffloads(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		linux := linuxMachine(t, 0, ipoib.Connected)
		a, b := daemonMachine(t, 2, "--device iblab3 --mode connected --mtu 2044"), daemonMachine(t, 3, "--device iblab2")
		for to, whole := range map[*machine]bool{b: true, linux: false} {
			a.awaitTransport(t, to, "RC")
			before := a.status(t).Counters
			a.transfer(t, to, to.v4)
			a.transfer(t, to, to.v6)
			after := a.status(t).Counters
			grown := func(name string) uint64 { return after[name] - before[name] }
			t.Logf("to %s: %d bytes in %d messages, %d of them copied", to.v4, grown("tx_bytes"), grown("tx_rc_packets"), grown("copied_bytes"))
			if got := grown("tx_super_packets"); (got > 0) != whole || whole && grown("copied_bytes") > transferSize {
				t.Errorf("%s got %d super-packets, or most of them were copied", to.v4, got)
			}
			// Linux cannot connect to a daemon that does not own QP1.
			if p := a.peer(t, to); p.RxTransport != "UD" || p.RxPackets == 0 || p.TxBytes < 2*transferSize {
				t.Errorf("a has %+v", p)
			}
		}
		if p := b.peer(t, a); p.RxTransport != "RC" || p.RxBytes < 2*transferSize {
			t.Errorf("b has %+v", p)
		}

		a.setMode(t, ipoib.Auto)
		if p := a.peer(t, linux); p.Transport != "UD" || !strings.Contains(p.Reason, "not an ipoibd") {
			t.Errorf("in mode auto a has %+v", p)
		}
	})
}
