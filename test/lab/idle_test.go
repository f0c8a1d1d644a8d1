//go:build lab

package lab

import (
	"strconv"
	"testing"
)

// TestIdleMemory holds a daemon with the default queues within 40 MiB. On a real
// adapter they are pinned, and so resident whether used or not.
func TestIdleMemory(t *testing.T) {
	Guest{Options: "--fabric ib --hcas 2", Daemon: true}.Run(t, func(t *testing.T) {
		Shell(t, "labctl host 0 connected")
		Shell(t, "ipoibd up ibd --device iblab1 --address 10.0.0.2/24 --mode connected")
		Shell(t, "ping -c 3 -i 0.3 -w 20 10.0.0.1")
		t.Log(Shell(t, "grep -E 'VmPin|Rss' /proc/$(busybox pidof ipoibd)/status"))
		const limit = 40 << 10
		if kib := must(strconv.Atoi(Shell(t, "awk '/VmRSS/ { print $2 }' /proc/$(busybox pidof ipoibd)/status"))); kib > limit {
			t.Errorf("%d KiB are resident, above the limit of %d", kib, limit)
		}
		Shell(t, "ipoibd down")
	})
}
