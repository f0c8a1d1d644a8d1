package ibverbs

// These mirror <rdma/rdma_netlink.h>. The comment after each is its name in C,
// which a test holds against the real header.
const (
	netlinkDevices     = 5  // RDMA_NL_NLDEV
	netlinkClientShift = 10 // __builtin_ctz(RDMA_NL_GET_TYPE(1, 0))
	commandGetDomains  = 14 // RDMA_NLDEV_CMD_RES_PD_GET
	commandGetPairs    = 10 // RDMA_NLDEV_CMD_RES_QP_GET
	attrDeviceIndex    = 1  // RDMA_NLDEV_ATTR_DEV_INDEX
	attrPort           = 3  // RDMA_NLDEV_ATTR_PORT_INDEX
	attrPairs          = 19 // RDMA_NLDEV_ATTR_RES_QP
	attrPair           = 20 // RDMA_NLDEV_ATTR_RES_QP_ENTRY
	attrType           = 26 // RDMA_NLDEV_ATTR_RES_TYPE
	attrState          = 27 // RDMA_NLDEV_ATTR_RES_STATE
	attrKernelName     = 29 // RDMA_NLDEV_ATTR_RES_KERN_NAME
	attrDomains        = 46 // RDMA_NLDEV_ATTR_RES_PD
	attrDomain         = 47 // RDMA_NLDEV_ATTR_RES_PD_ENTRY
)
