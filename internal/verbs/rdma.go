package verbs

import (
	"errors"
	"fmt"
)

const (
	// MaxRegion is the most memory that an RDMAConn can have.
	MaxRegion = 4 << 20
	// MaxTransfers is how many WRITEs and READs can be pending on one RDMAConn.
	MaxTransfers = 16
)

// ErrRemoteAccess is the cause of a failure after the peer's NAK for a wrong key or range.
var ErrRemoteAccess = errors.New("the peer denied access to its memory")

// RDMAConn is an RC queue pair for RDMA WRITE and READ, with scratch memory of
// its own. It carries no messages, so Send reports false.
//
// The side that connects with Sends makes the transfers, and its memory is closed
// to the peer. The other side's is open to this one connection until it ends.
type RDMAConn interface {
	Conn
	// Memory starts zeroed, and must not be touched after Close.
	Memory() []byte
	// Region is the peer's name for Memory, under a key of its own.
	Region() Region
	// Write and Read queue a transfer between Memory()[offset:] and all of the
	// peer's region, and report false as Send does. Transfers complete in order,
	// and Pending counts them. A READ sees every earlier WRITE, but a later WRITE
	// need not wait for it. One that fails breaks both ends of the connection.
	Write(offset int, to Region) bool
	Read(offset int, from Region) bool
}

// Region names memory for RDMA.
type Region struct {
	Address uint64
	Key     uint32
	Len     int
}

// Slice returns n bytes from offset on. Whether they exist is for the owner to say.
func (r Region) Slice(offset, n int) Region {
	return Region{Address: r.Address + uint64(offset), Key: r.Key, Len: n}
}

// CheckRegionLen is the check that an adapter's NewRDMAConn makes of its size.
func CheckRegionLen(size int) error {
	if size < 1 || size > MaxRegion {
		return fmt.Errorf("scratch memory has 1 to %d bytes, not %d", MaxRegion, size)
	}
	return nil
}
