package fabric

import (
	"slices"
	"testing"
	"time"
)

func TestABottleneckSpacesPacketsAndDropsItsTail(t *testing.T) {
	start, s := time.Unix(100, 0), shaper{Bottleneck: Bottleneck{Mbps: 10, Queue: 2 * time.Millisecond}}
	var waits []time.Duration
	for range 5 {
		if p := (Packet{Time: start, Data: make([]byte, 1250)}); s.pass(&p) {
			waits = append(waits, p.Time.Sub(start))
		}
	}
	if want := []time.Duration{time.Millisecond, 2 * time.Millisecond, 3 * time.Millisecond}; !slices.Equal(waits, want) {
		t.Errorf("packets left after %v, want %v", waits, want)
	}
}
