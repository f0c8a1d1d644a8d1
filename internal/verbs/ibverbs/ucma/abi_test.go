package ucma

import (
	"testing"

	"ipoibd/internal/verbs/ibverbs/abitest"
)

func TestMirrorsMatchTheHeaders(t *testing.T) {
	abitest.Check(t, "rdma/rdma_user_cm.h", "rdma/rdma_cma.h", "infiniband/ib.h")
}
