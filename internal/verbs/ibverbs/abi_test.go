package ibverbs

import (
	"testing"

	"ipoibd/internal/verbs/ibverbs/abitest"
)

func TestMirrorsMatchTheHeaders(t *testing.T) {
	abitest.Check(t, "rdma/rdma_netlink.h")
}
