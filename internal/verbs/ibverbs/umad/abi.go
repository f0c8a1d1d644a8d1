package umad

// This file mirrors <rdma/ib_user_mad.h>. The comment after each type, field and
// constant is its name in C, which a test holds against the real header. Byte
// arrays stand for big-endian fields.

type header struct { // struct ib_user_mad_hdr
	agent        uint32 // id
	status       uint32 // status
	timeoutMs    uint32 // timeout_ms
	_            [2]uint32
	qpn          [4]byte  // qpn
	qkey         [4]byte  // qkey
	lid          [2]byte  // lid
	sl           uint8    // sl
	pathBits     uint8    // path_bits
	grhPresent   uint8    // grh_present
	gidIndex     uint8    // gid_index
	hopLimit     uint8    // hop_limit
	trafficClass uint8    // traffic_class
	gid          [16]byte // gid
	flowLabel    [4]byte  // flow_label
	pkeyIndex    uint16   // pkey_index
	_            [6]byte
}

type registration struct { // struct ib_user_mad_reg_req2
	agent   uint32 // id
	qpn     uint32 // qpn
	class   uint8  // mgmt_class
	version uint8  // mgmt_class_version
	_       uint16
	_       uint32
	methods [2]uint64 // method_mask
	_       [8]byte
}

const (
	registerAgent   = 0xc0281b04 // IB_USER_MAD_REGISTER_AGENT2
	unregisterAgent = 0x40041b02 // IB_USER_MAD_UNREGISTER_AGENT
)
