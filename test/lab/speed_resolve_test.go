//go:build lab

package lab

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"ipoibd/client"
	"ipoibd/ipoib"
)

const lookUps = 100

type resolver interface {
	Resolve(context.Context, netip.Addr) (ipoib.Resolution, error)
	ResolveSA(context.Context, netip.Addr) (ipoib.Resolution, error)
}

// compareResolving asks a daemon, and then an interface in this process, which
// spares both ways the control socket.
func compareResolving(t testing.TB, f *figures, m *machine, ip netip.Addr) {
	m.inside(t, func() error {
		daemon, err := client.New(m.link)
		if err != nil {
			return err
		}
		return timeResolving(t.Context(), f, "resolving by socket", daemon, ip)
	})

	own := numbered(14)
	own.addNamespace(t)
	embedded, err := ipoib.Open(ipoib.Config{
		Name: own.link, Device: "iblab1", Netns: own.netns, Addresses: []netip.Prefix{netip.MustParsePrefix(own.v4 + "/24")},
	})
	check(t, err)
	defer embedded.Close()
	check(t, embedded.WaitUp(t.Context()))
	check(t, timeResolving(t.Context(), f, "resolving", embedded, ip))
}

func timeResolving(ctx context.Context, f *figures, figure string, r resolver, ip netip.Addr) error {
	var table, administrator []time.Duration
	for range lookUps {
		start := time.Now()
		if _, err := r.Resolve(ctx, ip); err != nil {
			return err
		}
		between := time.Now()
		if _, err := r.ResolveSA(ctx, ip); err != nil {
			return err
		}
		table, administrator = append(table, between.Sub(start)), append(administrator, time.Since(between))
	}
	f.record(figure, "table", median(table).Seconds())
	f.record(figure, "administrator", median(administrator).Seconds())
	return nil
}

func median(values []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
