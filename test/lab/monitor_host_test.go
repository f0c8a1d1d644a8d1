//go:build lab

package lab

import (
	"os"
	"strings"
	"syscall"
	"testing"
)

func testHostMonitor(t *testing.T) {
	const instances = `unshare -m sh -c 'mount -t tracefs tracefs /sys/kernel/tracing && ls /sys/kernel/tracing/instances'`
	m := guestRoot
	all, some := m.background(t, "ipoibd monitor --host"), m.background(t, "ipoibd monitor --host --class perf,0x01 --json")
	all.await(t, "onitoring")
	some.await(t, "onitoring")

	lid := strings.TrimSpace(Shell(t, "printf %%d $(cat /sys/class/infiniband/iblab0/ports/1/lid)"))
	Shell(t, "smpquery -C iblab1 -D nodeinfo 0,1; smpquery -C iblab1 portinfo %s; perfquery -C iblab1 -t 200 %[1]s || true", lid)
	all.await(t, "iblab1:1 tx smp-dr (0x81) Get NodeInfo")
	all.await(t, "iblab1:1 rx smp-dr (0x81) GetResp NodeInfo, TID")
	all.await(t, "iblab1:1 tx LID "+lid+" smp-lid (0x01) Get PortInfo")
	all.await(t, "iblab1:1 tx LID "+lid+" perf (0x04) Get ClassPortInfo")
	Shell(t, "kill -HUP $(pidof opensm)") // It sweeps.
	all.await(t, "iblab0:1 tx smp-dr (0x81) Get SwitchInfo")
	some.await(t, `"class":"perf"`)
	if text := some.output(); !strings.Contains(text, `"class":"smp-lid"`) || strings.Contains(text, "smp-dr") {
		t.Errorf("the filter passed\n%s", text)
	}
	t.Log(all.output())

	// The next monitor tidies up after one that was killed, and ends with its reader.
	all.stop()
	check(t, some.command.Process.Signal(syscall.SIGKILL))
	some.stop()
	Shell(t, "(while smpquery -C iblab1 -D nodeinfo 0,1; do :; done >/dev/null & ipoibd monitor --host | head -n 1; kill $!)")
	if left := Shell(t, instances); left != "" || strings.Contains(string(must(os.ReadFile("/proc/mounts"))), "tracefs") {
		t.Errorf("tracefs is mounted, or has the instances %q", left)
	}
	text, _ := m.try("setpriv --reuid 65534 ipoibd monitor --host")
	wantPhrases(t, text, "run as root")
}
