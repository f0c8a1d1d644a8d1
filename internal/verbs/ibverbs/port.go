// Package ibverbs is the adapter for real InfiniBand and RoCE devices.
package ibverbs

import (
	"fmt"

	"ipoibd/internal/verbs"
)

// Open opens the port that device names: NAME, NAME:PORT or a port GUID. With
// "" it takes the first port, an active one if there is any.
func Open(device string) (verbs.Port, error) {
	devices, err := readDevices()
	if err != nil {
		return nil, err
	}
	c, err := choose(devices, device)
	if err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("cannot open %s: this build cannot drive RDMA devices", c)
}
