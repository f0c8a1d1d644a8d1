package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

// keepPeer drops all peers from s but the one with an IP address, link address or stand-in MAC.
func keepPeer(s *control.Status, address string) {
	ip, _ := netip.ParseAddr(address)
	s.Peers = slices.DeleteFunc(s.Peers, func(p ipoib.PeerStatus) bool {
		return !slices.Contains(p.Addresses, ip.WithZone("").Unmap()) && !strings.EqualFold(address, p.LinkAddress) && !strings.EqualFold(address, p.MAC)
	})
}

func printPeers(t table, s *control.Status) {
	t.row()
	if len(s.Peers) == 0 {
		t.row("Peers: none")
		return
	}
	t.row("Peers:")
	for _, p := range s.Peers {
		remarks := []string{cmp.Or(joined(p.Addresses), "no address")}
		if p.QueuedBytes > 0 {
			remarks = append(remarks, fmt.Sprintf("%d bytes queued", p.QueuedBytes))
		}
		if p.Ipoibd {
			remarks = append(remarks, "runs ipoibd")
		}
		t.row("  "+p.Transport, fmt.Sprintf("MTU %d", p.MTU), strings.Join(remarks, "; "))
		for _, detail := range peerDetails(s, &p) {
			t.row("", "", detail)
		}
	}
}

func peerDetails(s *control.Status, p *ipoib.PeerStatus) []string {
	details := []string{p.LinkAddress}
	add := func(wanted bool, format string, args ...any) {
		if wanted {
			details = append(details, fmt.Sprintf(format, args...))
		}
	}
	add(p.MAC != "", "stand-in MAC %s", p.MAC)
	add(p.TxPackets > 0, "sent %s, now over %s", volume(p.TxBytes, p.TxPackets), p.Transport)
	add(p.RxTransport != "", "received %s, the last over %s", volume(p.RxBytes, p.RxPackets), p.RxTransport)
	add(p.Drops+p.Retransmits > 0, "%d dropped, %d retransmitted", p.Drops, p.Retransmits)
	add(p.Reason != "" && p.Transport == "RC", "on RC: %s", p.Reason)
	add(p.Reason != "" && p.Transport != "RC", "not on RC: %s", p.Reason)
	add(p.LastFailure != "", "last failure, %s ago: %s", time.Since(p.LastFailureAt).Round(time.Second), p.LastFailure)
	add(p.SuspectSize, "%s", probeAdvice(s, p))
	return details
}

func volume(bytes, packets uint64) string {
	if packets == 1 {
		return scaled(float64(bytes), " ") + "B in 1 packet"
	}
	return fmt.Sprintf("%sB in %d packets", scaled(float64(bytes), " "), packets)
}

func probeAdvice(s *control.Status, p *ipoib.PeerStatus) string {
	return fmt.Sprintf("small packets pass, so large ones may not: run `ipoibd probe %s %s`", s.Name, peerName(p))
}

func peerName(p *ipoib.PeerStatus) string {
	if len(p.Addresses) == 0 {
		return p.LinkAddress
	}
	return p.Addresses[0].String()
}
