package api

import "net/netip"

// ProbeOptions say what a probe does beyond UD and RC.
type ProbeOptions struct {
	// RDMA writes and reads a scratch region of the peer's, which must have
	// probe.rdma=1. It fills the path for about a second.
	RDMA bool
}

// Probe is what trying the path to a peer has found. Its JSON form is what
// `ipoibd probe --json` prints.
type Probe struct {
	IP          netip.Addr `json:"ip"`
	LinkAddress string     `json:"link_address"`
	Ipoibd      bool       `json:"ipoibd"`
	// Transports has UD, and then RC.
	Transports []TransportProbe `json:"transports"`
	// RDMA is absent unless it was asked for and has worked.
	RDMA *RDMAProbe `json:"rdma,omitempty"`
	// Faults say in words what is wrong, and what to do. A healthy path has none.
	Faults []string `json:"faults,omitempty"`
}

// TransportProbe describes the way to a peer over one transport.
type TransportProbe struct {
	// Transport is "UD" or "RC".
	Transport string `json:"transport"`
	// Method is what showed that a packet had arrived: "echo" (ipoibd's own),
	// "ICMP", "ARP" or "ACK". It is absent if none did, and Reason then says why.
	Method string `json:"method,omitempty"`
	Reason string `json:"reason,omitempty"`

	// Sent and Lost count the small packets whose round trips were timed.
	Sent         int     `json:"sent"`
	Lost         int     `json:"lost"`
	MinMicros    float64 `json:"rtt_min_us"`
	MedianMicros float64 `json:"rtt_median_us"`
	MaxMicros    float64 `json:"rtt_max_us"`
	// LargestBytes is the largest IP packet that arrives in one message, and
	// PromisedBytes the largest that the path and the peer say they take.
	LargestBytes  int `json:"largest_bytes"`
	PromisedBytes int `json:"promised_bytes"`
}

// RDMAProbe describes RDMA WRITE and READ on a peer's scratch region. What was
// written has been read back and compared.
type RDMAProbe struct {
	RegionBytes int     `json:"region_bytes"`
	WriteMbps   float64 `json:"write_mbps"`
	ReadMbps    float64 `json:"read_mbps"`
}
