package ibv

import (
	"testing"

	"ipoibd/internal/verbs/ibverbs/abitest"
)

func TestMirrorsMatchTheHeaders(t *testing.T) {
	abitest.Check(t, "infiniband/verbs.h")
}
