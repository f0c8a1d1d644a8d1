//go:build lab

package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/client"
	"ipoibd/ipoib"
)

const (
	speedRounds  = 5
	speedSeconds = 3
	lookUps      = 300
	figuresFile  = "figures"
)

// BenchmarkSpeed measures ipoibd against Linux's IPoIB. Under emulation only ratios
// and counts mean anything.
func BenchmarkSpeed(b *testing.B) {
	shared := Guest{Options: "--fabric ib --hcas 3"}.Measure(b, func(b *testing.B) {
		// Each daemon shares the adapter of its rival.
		linux := contender{from: linuxMachine(b, 1, ipoib.Datagram), to: linuxMachine(b, 2, ipoib.Datagram)}
		ours := contender{from: daemonMachine(b, 12, "--device iblab1"), to: daemonMachine(b, 13, "--device iblab2 --set ats.publish=1")}
		for _, c := range []contender{linux, ours} {
			c.to.background(b, "iperf3 --server --forceflush").await(b, "listening")
		}
		figures := []string{fmt.Sprintf("Emulated InfiniBand adapters; one TCP stream; medians of %d interleaved rounds of %d s", speedRounds, speedSeconds)}
		figures = append(figures, "idle daemon: "+ours.from.memory(b))
		for _, mode := range bothModes {
			figures = append(figures, race(b, mode, linux, ours)...)
		}
		figures = append(figures, compareResolving(b, ours.from, netip.MustParseAddr(ours.to.v4))...)
		figures = append(figures, "daemon after these runs: "+ours.from.memory(b))
		check(b, os.WriteFile(figuresFile, []byte(strings.Join(figures, "\n")), 0o644))
	})
	b.ReportMetric(0, "ns/op")
	if !InGuest() {
		for _, line := range strings.Split(string(must(os.ReadFile(filepath.Join(shared, figuresFile)))), "\n") {
			b.Log(line)
		}
	}
}

// memory tells the pinned queues apart, which are resident whether used or not.
func (m *machine) memory(t testing.TB) string {
	return Shell(t, `awk '/^VmPin/ { pinned = $2 } /^VmRSS/ { printf "%%.1f MiB resident, %%.1f of them pinned", $2 / 1024, pinned / 1024 }' /proc/%d/status`,
		m.status(t).PID)
}

type contender struct{ from, to *machine }

// megabits runs iperf3, and returns the rate at its receiver.
func (c contender) megabits(t testing.TB, seconds int) float64 {
	var result struct {
		End struct {
			Received struct {
				BitsPerSecond float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	output := c.from.run(t, "iperf3 --json --time %d --client %s", seconds, c.to.v4)
	if err := json.Unmarshal([]byte(output), &result); err != nil || result.End.Received.BitsPerSecond == 0 {
		t.Fatalf("iperf3 said %s (%v)", output, err)
	}
	return result.End.Received.BitsPerSecond / 1e6
}

func race(t testing.TB, mode ipoib.Mode, linux, ours contender) []string {
	for _, c := range []contender{linux, ours} {
		c.from.setMode(t, mode)
		c.to.setMode(t, mode)
		awaitContact(t, c.from, c.to)
		c.megabits(t, 1) // warms the emulator up
	}
	ours.from.awaitTransport(t, ours.to, transportOf(mode))
	sender, receiver := ours.from.status(t).Counters, ours.to.status(t).Counters
	var linuxRates, ourRates, ratios []float64
	for round := range speedRounds {
		rates := map[contender]float64{}
		order := []contender{linux, ours}
		if round%2 == 1 {
			slices.Reverse(order)
		}
		for _, c := range order {
			rates[c] = c.megabits(t, speedSeconds)
		}
		linuxRates, ourRates = append(linuxRates, rates[linux]), append(ourRates, rates[ours])
		ratios = append(ratios, rates[ours]/rates[linux])
	}
	return []string{
		fmt.Sprintf("%s mode: Linux %.0f Mbit/s, ipoibd %.0f Mbit/s; ratio %.2f (%.2f to %.2f)",
			mode, median(linuxRates), median(ourRates), median(ratios), slices.Min(ratios), slices.Max(ratios)),
		fmt.Sprintf("%s mode, sender: %s", mode, describeCosts(sender, ours.from.status(t).Counters)),
		fmt.Sprintf("%s mode, receiver: %s", mode, describeCosts(receiver, ours.to.status(t).Counters)),
	}
}

// describeCosts divides by the traffic of both directions, acknowledgements included.
func describeCosts(before, after map[string]uint64) string {
	grown := func(names ...string) (sum float64) {
		for _, name := range names {
			sum += float64(after[name] - before[name])
		}
		return sum
	}
	packets := grown("tx_ud_packets", "tx_rc_packets", "rx_ud_packets", "rx_rc_packets")
	return fmt.Sprintf("%.3f bytes copied per byte; per packet %.2f system calls, %.2f library calls, %.2f completions",
		grown("copied_bytes")/grown("tx_bytes", "rx_bytes"),
		grown("system_calls")/packets, grown("library_calls")/packets, grown("completions")/packets)
}

type resolver interface {
	Resolve(context.Context, netip.Addr) (ipoib.Resolution, error)
	ResolveSA(context.Context, netip.Addr) (ipoib.Resolution, error)
}

// compareResolving asks a daemon, and then an interface in this process, which
// spares both ways the control socket.
func compareResolving(t testing.TB, m *machine, ip netip.Addr) (figures []string) {
	m.inside(t, func() error {
		daemon, err := client.New(m.link)
		if err != nil {
			return err
		}
		times, err := timeResolving(t.Context(), daemon, ip)
		figures = append(figures, "resolving through package client: "+times)
		return err
	})

	own := numbered(14)
	own.addNamespace(t)
	embedded, err := ipoib.Open(ipoib.Config{
		Name: own.link, Device: "iblab1", Netns: own.netns, Addresses: []netip.Prefix{netip.MustParsePrefix(own.v4 + "/24")},
	})
	check(t, err)
	defer embedded.Close()
	check(t, embedded.WaitUp(t.Context()))
	times, err := timeResolving(t.Context(), embedded, ip)
	check(t, err)
	return append(figures, "resolving through package ipoib: "+times)
}

func timeResolving(ctx context.Context, r resolver, ip netip.Addr) (string, error) {
	var table, administrator []time.Duration
	for range lookUps {
		start := time.Now()
		if _, err := r.Resolve(ctx, ip); err != nil {
			return "", err
		}
		between := time.Now()
		if _, err := r.ResolveSA(ctx, ip); err != nil {
			return "", err
		}
		table, administrator = append(table, between.Sub(start)), append(administrator, time.Since(between))
	}
	quick, slow := median(table), median(administrator)
	return fmt.Sprintf("table %v, subnet administrator %v; ratio %.1f (medians of %d)",
		quick.Round(time.Microsecond), slow.Round(time.Microsecond), float64(slow)/float64(quick), lookUps), nil
}

func median[T float64 | time.Duration](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
