package umad

import (
	"testing"

	"ipoibd/internal/verbs/ibverbs/abitest"
)

func TestMirrorsMatchTheHeaders(t *testing.T) {
	abitest.Check(t, "rdma/ib_user_mad.h")
}
