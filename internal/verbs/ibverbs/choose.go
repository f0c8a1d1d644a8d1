package ibverbs

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"ipoibd/internal/verbs"
	"ipoibd/internal/wire"
)

// ErrNoDevices means that no device was named and the host has no RDMA port.
var ErrNoDevices = errors.New("this host has no InfiniBand or RoCE port")

// candidate is a port that could carry IPoIB.
type candidate struct {
	device *DeviceReport
	port   *PortReport
}

func (c candidate) String() string { return fmt.Sprintf("%s:%d", c.device.Name, c.port.Number) }

// choose finds the port that want names. Where that leaves a choice, it takes
// the first active port, else the first with a cable, else the first.
func choose(devices []DeviceReport, want string) (candidate, error) {
	var best candidate
	var all []string
	for i := range devices {
		device := &devices[i]
		// iWARP adapters and the like have no datagram service.
		if device.NodeType != "CA" {
			if name, _, _ := strings.Cut(want, ":"); name == device.Name {
				return best, fmt.Errorf("%s is neither an InfiniBand nor a RoCE adapter (its node type is %q); "+
					"choose another device, or an underlay for the embedded adapter", name, device.NodeType)
			}
			continue
		}
		for j := range device.Ports {
			c := candidate{device, &device.Ports[j]}
			all = append(all, c.String())
			if c.matches(want) && (best.port == nil || c.readiness() > best.readiness()) {
				best = c
			}
		}
	}
	switch {
	case best.port != nil:
		return best, nil
	case want == "":
		return best, ErrNoDevices
	case len(all) == 0:
		return best, fmt.Errorf("no RDMA port %q: this host has none; load the adapter's driver, or choose an underlay for the embedded adapter", want)
	}
	return best, fmt.Errorf("no RDMA port %q: this host has %s", want, strings.Join(all, ", "))
}

func (c candidate) matches(want string) bool {
	if want == "" || want == c.device.Name || want == c.String() {
		return true
	}
	guid, ok := parseGUID(want)
	return ok && guid == c.port.GUID
}

func (c candidate) readiness() int {
	switch {
	case c.port.State == verbs.PortActive:
		return 2
	case c.port.Phys == verbs.PhysLinkUp:
		return 1
	}
	return 0
}

// parseGUID takes a GUID as ibstat prints it, or as sysfs does.
func parseGUID(text string) (wire.GUID, bool) {
	digits, prefixed := strings.CutPrefix(strings.ToLower(text), "0x")
	digits = strings.ReplaceAll(digits, ":", "")
	n, err := strconv.ParseUint(digits, 16, 64)
	return wire.GUID(n), err == nil && n != 0 && (prefixed || len(digits) == 16)
}
