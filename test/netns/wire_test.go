package netns

import (
	"slices"
	"testing"
)

// The topology is twoHosts, with a capture on a's eth0.
func TestOthersCanReadTheWire(t *testing.T) {
	t.Parallel()
	for _, u := range []underlay{jumbo, {mtu: 1500, ipv6: true}} {
		t.Run(u.String(), func(t *testing.T) {
			t.Parallel()
			a, b := twoHosts(t, u)
			tap := a.tap(b)
			upAll([]*host{a, b})
			// The large ping and TCP leave as UDP GSO packets, in which the ICRC is hardest.
			talk := func() {
				for _, ip := range b.ips() {
					a.ping(ip)
					a.ping(ip, "-s 20001")
				}
				a.startTransfer(b, b.ip4, 100_000, 0).arrivesWhole()
			}

			talk()
			tap.mark()
			a.setMode(connected)
			talk()
			tap.mark()
			a.setMode(datagram)
			b.awaitQueuePairs(1)
			tap.mark()
			talk()
			file := tap.save()

			frames := a.dissect(file)
			for phase, want := range map[int][]string{
				1: nil,
				2: {"REQ", "REP", "RTU", "RC only", "ACK", "RC first", "RC middle", "RC last"},
				3: {"DREQ", "DREP"},
				4: nil,
			} {
				during := slices.DeleteFunc(slices.Clone(frames), func(f frame) bool {
					// The last of TCP's goodbye may straddle the mark.
					straggler := phase == 3 && (f.kind == "RC only" || f.kind == "ACK")
					return f.phase != phase || f.kind == "UD" || straggler
				})
				if got := kindsOf(during); !sameOpening(got, want) {
					t.Errorf("beside UD, phase %d has %q, want %q", phase, got, want)
				}
			}
			for _, protocol := range []string{"arp", "icmp", "icmpv6", "tcp"} {
				if !slices.ContainsFunc(frames, func(f frame) bool { return f.kind == "UD" && slices.Contains(f.protocols, protocol) }) {
					t.Errorf("tshark found no %s inside the datagrams", protocol)
				}
			}
			a.checkICRCs(file, len(frames))
		})
	}
}

// sameOpening reports whether two lists hold the same kinds, and agree on the
// order of the handshake and of the first message after it.
func sameOpening(got, want []string) bool {
	opening := min(len(want), 4)
	return slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) &&
		slices.Equal(got[:opening], want[:opening])
}
