package netdev

import (
	"errors"
	"math"

	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// SetSpeed sets the speed that ethtool and sysfs show, where a TUN has a made-up
// one. Bonds, routing daemons and monitoring go by it. Zero shows as unknown.
func (c *configurer) SetSpeed(mbps int) error {
	state, err := c.State()
	if err != nil {
		return err
	}
	speed := uint32(mbps)
	if mbps == 0 {
		speed = math.MaxUint32
	}
	settings := new(ethtool.EthtoolCmd)
	if _, err = c.ethtool.CmdGet(settings, state.Name); err == nil {
		settings.Speed, settings.Speed_hi = uint16(speed), uint16(speed>>16)
		_, err = c.ethtool.CmdSet(settings, state.Name)
	}
	if errors.Is(err, unix.EOPNOTSUPP) { // before Linux 4.18
		return nil
	}
	return failure("setting the speed", err)
}

var _ host.SpeedSetter = (*configurer)(nil)
