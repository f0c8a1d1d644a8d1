//go:build lab

package lab

import (
	"context"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

// watchGaps sends a light stream. The function that it returns waits until that flows,
// and ends it. The receiver's report comes later, after a wait for stragglers.
func (m *machine) watchGaps(t testing.TB, to *machine, ip string) (finish func() <-chan stream.Report) {
	t.Helper()
	in := to.listen(t, ip)
	out := m.dial(t, "udp", in.address)
	sending, stop := context.WithCancel(t.Context())
	go func() {
		defer out.Close()
		_, _ = stream.Send(sending, out, stream.Spec{Size: smallDatagram, Rate: 20}) // The receiver tells.
	}()
	received := make(chan stream.Report, 1)
	go func() {
		defer in.Close()
		report, _ := stream.Receive(t.Context(), in.UDPConn)
		received <- report
	}()
	return func() <-chan stream.Report {
		t.Helper()
		m.awaitReach(t, to, ip)
		stop()
		return received
	}
}

// restartUnderLoad restarts a daemon that talks to a kernel peer and to another
// daemon, in each mode, and reports the longest pause of any stream.
func restartUnderLoad(t testing.TB, rounds int, report func(ipoib.Mode, time.Duration)) {
	ours := daemonMachine(t, 3, "--device iblab2")
	peers := []*machine{linuxMachine(t, 0, ipoib.Connected), daemonMachine(t, 4, "--device iblab3 --mode connected")}
	var conversations []conversation
	for _, peer := range peers {
		awaitContact(t, ours, peer)
		conversations = append(conversations, ours.converse(t, peer, peer.v4), ours.converse(t, peer, peer.v6))
	}
	for _, mode := range bothModes {
		ours.setMode(t, mode)
		for range rounds {
			var streams []func() <-chan stream.Report
			for _, peer := range peers {
				streams = append(streams, ours.watchGaps(t, peer, peer.v4), peer.watchGaps(t, ours, ours.v4), peer.watchGaps(t, ours, ours.v6))
			}
			_, err := ours.daemon.Restart(t.Context())
			check(t, err)
			for _, c := range conversations {
				c.goesOn(t)
			}
			var reports []<-chan stream.Report
			for _, finish := range streams {
				reports = append(reports, finish())
			}
			var longest time.Duration
			for n, received := range reports {
				r := <-received
				if longest = max(longest, r.LongestGap); r.Repeated+r.Damaged > 0 {
					t.Errorf("stream %d in %s mode: %v", n, mode, r)
				}
			}
			report(mode, longest)
		}
	}
	for _, peer := range peers {
		ours.awaitTransport(t, peer, "RC")
	}
}

func TestRestart(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		restartUnderLoad(t, 1, func(mode ipoib.Mode, gap time.Duration) { t.Logf("%s mode: the longest pause was %v", mode, gap) })
	})
}

// BenchmarkRestart gives the longest pause in five restarts, which should be under a second.
func BenchmarkRestart(b *testing.B) {
	SharedSubnet.guest.Measure(b, func(b *testing.B) {
		longest := map[ipoib.Mode]time.Duration{}
		restartUnderLoad(b, 5, func(mode ipoib.Mode, gap time.Duration) { longest[mode] = max(longest[mode], gap) })
		for mode, gap := range longest {
			b.ReportMetric(float64(gap.Milliseconds()), string(mode)+"-pause-ms")
		}
	})
}
