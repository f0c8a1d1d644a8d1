//go:build !amd64

package packet

import "math"

const minVectorLen = math.MaxInt

func sumVectors(b []byte, sum uint64) ([]byte, uint64) { return b, sum }
