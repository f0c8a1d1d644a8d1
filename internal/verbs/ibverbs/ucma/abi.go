package ucma

// This file mirrors <rdma/rdma_user_cm.h> and the headers that go with it. The
// comment after each type, field and constant is its name in C, which a test
// holds against the real headers. Byte arrays stand for big-endian fields. A
// type marked "prefix" leaves out an optional end that older kernels lack.

// ID is the kernel's record of one connection. To open one, call Resolve; on
// AddressResolved, SetPath; on RouteResolved, Connect; and on Replied, ready the
// queue pair with Params and call Establish.
type ID uint32

type commandHeader struct { // struct rdma_ucm_cmd_hdr
	command uint32 // cmd
	in      uint16 // in
	out     uint16 // out
}

const (
	commandCreateID    = 0  // RDMA_USER_CM_CMD_CREATE_ID
	commandDestroyID   = 1  // RDMA_USER_CM_CMD_DESTROY_ID
	commandConnect     = 6  // RDMA_USER_CM_CMD_CONNECT
	commandAccept      = 8  // RDMA_USER_CM_CMD_ACCEPT
	commandInitQPAttr  = 11 // RDMA_USER_CM_CMD_INIT_QP_ATTR
	commandGetEvent    = 12 // RDMA_USER_CM_CMD_GET_EVENT
	commandSetOption   = 14 // RDMA_USER_CM_CMD_SET_OPTION
	commandResolveAddr = 21 // RDMA_USER_CM_CMD_RESOLVE_ADDR

	familyIB    = 27    // AF_IB
	portSpaceIB = 0x13f // RDMA_PS_IB
	typeRC      = 2     // IBV_QPT_RC
	stateRTR    = 2     // IBV_QPS_RTR
	stateRTS    = 3     // IBV_QPS_RTS
	levelIB     = 1     // RDMA_OPTION_IB
	optionPath  = 1     // RDMA_OPTION_IB_PATH
	pathFlags   = 0x2b  // IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL
)

// Kinds of Event.
const (
	AddressResolved = 0  // RDMA_CM_EVENT_ADDR_RESOLVED
	AddressError    = 1  // RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved   = 2  // RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError      = 3  // RDMA_CM_EVENT_ROUTE_ERROR
	Replied         = 5  // RDMA_CM_EVENT_CONNECT_RESPONSE
	ConnectError    = 6  // RDMA_CM_EVENT_CONNECT_ERROR
	Unreachable     = 7  // RDMA_CM_EVENT_UNREACHABLE
	Rejected        = 8  // RDMA_CM_EVENT_REJECTED
	Disconnected    = 10 // RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoved   = 11 // RDMA_CM_EVENT_DEVICE_REMOVAL
)

type createID struct { // struct rdma_ucm_create_id
	tag       uint64 // uid
	response  uint64 // response
	portSpace uint16 // ps
	qpType    uint8  // qp_type
	_         [5]byte
}

type createIDResponse struct { // struct rdma_ucm_create_id_resp
	id ID // id
}

type destroyID struct { // struct rdma_ucm_destroy_id
	response uint64 // response
	id       ID     // id
	_        uint32
}

type socketAddress struct { // struct sockaddr_ib
	family      uint16  // sib_family
	pkey        [2]byte // sib_pkey
	_           uint32
	gid         [16]byte // sib_addr
	serviceID   [8]byte  // sib_sid
	serviceMask [8]byte  // sib_sid_mask
	_           uint64
}

type addressStorage struct { // struct __kernel_sockaddr_storage
	_ [0]uint64
	socketAddress
	_ [80]byte
}

type resolveAddr struct { // struct rdma_ucm_resolve_addr
	id              ID     // id
	timeoutMs       uint32 // timeout_ms
	sourceSize      uint16 // src_size
	destinationSize uint16 // dst_size
	_               uint32
	source          addressStorage // src_addr
	destination     addressStorage // dst_addr
}

type setOption struct { // struct rdma_ucm_set_option
	value  uint64 // optval
	id     ID     // id
	level  uint32 // level
	name   uint32 // optname
	length uint32 // optlen
}

type pathData struct { // struct ibv_path_data
	flags        uint32 // flags
	_            uint32
	_            uint64
	dgid         [16]byte // path.dgid
	sgid         [16]byte // path.sgid
	dlid         [2]byte  // path.dlid
	slid         [2]byte  // path.slid
	flowAndHops  [4]byte  // path.flowlabel_hoplimit
	trafficClass uint8    // path.tclass
	reversible   uint8    // path.reversible_numpath
	pkey         [2]byte  // path.pkey
	sl           [2]byte  // path.qosclass_sl
	mtu          uint8    // path.mtu
	rate         uint8    // path.rate
	lifetime     uint8    // path.packetlifetime
	_            [7]byte
}

type connParam struct { // struct rdma_ucm_conn_param
	qpn        uint32 // qp_num
	_          uint32
	private    [256]byte // private_data
	privateLen uint8     // private_data_len
	srq        bool      // srq
	_          [3]uint8
	retries    uint8 // retry_count
	rnrRetries uint8 // rnr_retry_count
	valid      bool  // valid
}

type connect struct { // struct rdma_ucm_connect, prefix
	param connParam // conn_param
	id    ID        // id
	_     uint32
}

type accept struct { // struct rdma_ucm_accept, prefix
	_  uint64
	_  connParam
	id ID // id
	_  uint32
}

type initQPAttr struct { // struct rdma_ucm_init_qp_attr
	response uint64 // response
	id       ID     // id
	state    uint32 // qp_state
}

type qpAttr struct { // struct ib_uverbs_qp_attr
	_          [6]uint32
	recvPSN    uint32 // rq_psn
	sendPSN    uint32 // sq_psn
	remoteQPN  uint32 // dest_qp_num
	_          uint32
	_          [2][32]byte
	_          [6]uint32
	_          [6]uint8
	timeout    uint8 // timeout
	retries    uint8 // retry_cnt
	rnrRetries uint8 // rnr_retry
	_          [7]uint8
}

type getEvent struct { // struct rdma_ucm_get_event
	response uint64 // response
}

type eventResponse struct { // struct rdma_ucm_event_resp
	_      uint64
	id     ID        // id
	kind   uint32    // event
	status int32     // status
	param  connParam // param.conn
	_      [44]byte
}
