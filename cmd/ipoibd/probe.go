package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

func init() { register(72, probeCommand) }

func probeCommand() *cli.Command {
	return &cli.Command{
		Name:      "probe",
		Usage:     "measure the path to a peer, and find the size at which it fails",
		UsageText: "ipoibd probe [NAME] IP [--rdma]",
		Description: `Gives the round trip, the loss and the largest IP packet that reaches a host on
the link, over UD and over RC, whatever the mode and beside the traffic. It exits
with status 1 if that size is less than the path promises, or nothing arrives.
The size is that of the way out: for the way back, probe from the peer. --rdma
needs probe.rdma=1 on the peer, and fills the path for about a second.

Example:
  ipoibd probe 10.0.0.2
  ipoibd probe ib0 10.0.0.2 --rdma --json`,
		Flags:  []cli.Flag{switchFlag("rdma", "also try RDMA WRITE and READ, and check the data"), jsonFlag(), netnsFlag()},
		Action: probe,
	}
}

func probe(c *cli.Context) error {
	client, ip, err := findDaemonAndIP(c)
	if err != nil {
		return err
	}
	found, err := control.Probe.Do(c.Context, client, control.ProbeArgs{IP: ip, RDMA: c.Bool("rdma")})
	switch {
	case err != nil:
	case c.Bool("json"):
		err = printJSON(c, found)
	default:
		err = printProbe(c.App.Writer, found)
	}
	if err == nil && found.Faults != nil {
		return errors.New(strings.Join(found.Faults, "\n"))
	}
	return err
}

func printProbe(w io.Writer, p ipoib.Probe) error {
	t, stack := newTable(w), "another stack"
	if p.Ipoibd {
		stack = "ipoibd"
	}
	t.row(fmt.Sprintf("%v runs %s", p.IP, stack))
	t.row("", "Round trip (min/median/max)", "Lost", "Largest packet", "Seen by")
	for _, way := range p.Transports {
		if way.Method == "" {
			t.row(way.Transport, "not measured: "+way.Reason)
			continue
		}
		largest := fmt.Sprint(way.LargestBytes, " bytes")
		if way.LargestBytes < way.PromisedBytes {
			largest = fmt.Sprintf("%d bytes, NOT %d", way.LargestBytes, way.PromisedBytes)
		}
		t.row(way.Transport, fmt.Sprintf("%.3f/%.3f/%.3f ms", way.MinMicros/1000, way.MedianMicros/1000, way.MaxMicros/1000),
			fmt.Sprintf("%d of %d", way.Lost, way.Sent), largest, way.Method)
	}
	if r := p.RDMA; r != nil {
		t.row(fmt.Sprintf("RDMA WRITE %s, READ %s; all %d bytes read back as written", bitRate(r.WriteMbps), bitRate(r.ReadMbps), r.RegionBytes))
	}
	return t.Flush()
}
