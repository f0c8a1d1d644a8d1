package ucma

import (
	"testing"

	"ipoibd/internal/verbs/ibverbs/abitest"
)

func TestMirrorsMatchTheHeaders(t *testing.T) {
	abitest.Check(t, "both.h", "infiniband/ib.h")
}
