package control

import (
	"net/netip"
	"time"

	"ipoibd/internal/api"
)

// Probe tries the path to a peer. Finding the size at which a long path fails
// takes many time-outs.
var Probe = Call[ProbeArgs, api.Probe]{Op: "probe", Timeout: 3 * time.Minute}

// ProbeArgs are the arguments of Probe.
type ProbeArgs struct {
	IP   netip.Addr `json:"ip,omitzero"`
	RDMA bool       `json:"with_rdma,omitempty"`
}
