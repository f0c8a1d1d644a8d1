package daemon

import (
	"context"

	"ipoibd/internal/control"
	"ipoibd/ipoib"
)

func (d *Daemon) probe(ctx context.Context, args control.ProbeArgs) (ipoib.Probe, error) {
	return d.iface.Probe(ctx, args.IP, ipoib.ProbeOptions{RDMA: args.RDMA})
}
