package ibv

import (
	"runtime"
	"unsafe"
)

// Domain is a protection domain beside the device's own, for memory that a peer may use.
type Domain uintptr

// NewDomain makes a protection domain.
func (d *Device) NewDomain() (Domain, error) {
	handle, err := lib.allocPD.create(d.handle)
	return Domain(handle), err
}

// Destroy frees the domain, after its queue pairs and regions.
func (pd Domain) Destroy() error { return destroy(&lib.deallocPD, pd) }

// NewQP is the device's NewQP, in this domain.
func (pd Domain) NewQP(attr QPInitAttr) (QP, error) { return (&Device{pd: uintptr(pd)}).NewQP(attr) }

// Expose is Register, but the peers of the domain's queue pairs may write and read.
func (pd Domain) Expose(memory []byte) (MR, error) {
	return register(uintptr(pd), memory, accessLocalWrite|AccessRemoteWrite|AccessRemoteRead)
}

// Remote is what a peer quotes to use the region.
func (mr MR) Remote() (address uint64, key uint32) {
	region := at[memoryRegion](uintptr(mr))
	return uint64(region.address), region.rkey
}

// Transfer is an RDMA WRITE or READ.
type Transfer struct {
	ID      uint64
	Opcode  uint32 // Write or Read
	Local   []byte
	Region  MR // that holds Local
	Address uint64
	Key     uint32
}

// PostTransfer posts one signalled transfer.
func (d *Device) PostTransfer(qp QP, t Transfer) error {
	list := NewSendList(1)
	wr := list.Add(nil, t.Local, t.Region.Key())
	wr.ID, wr.opcode, wr.Flags = t.ID, t.Opcode, Signalled
	remote := (*transferWR)(unsafe.Pointer(wr))
	remote.address, remote.key = t.Address, t.Key
	err := d.PostSends(qp, list)
	runtime.KeepAlive(list)
	return err
}
