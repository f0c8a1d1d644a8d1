//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"ipoibd/ipoib"
)

// TestFirstRun does what someone with a new card would: selftest, and then probe.
func TestFirstRun(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		linux := linuxMachine(t, 1, ipoib.Connected)
		ours := daemonMachine(t, 3, "--device iblab2")
		other := daemonMachine(t, 4, "--device iblab3 --set probe.rdma=1")
		t.Run("Selftest", func(t *testing.T) { testSelftestBeside(t, ours, linux) })
		t.Run("Probe", func(t *testing.T) { testProbes(t, ours, other, linux) })
		t.Run("SelftestFails", testSelftestFailures)
	})
}

func TestFirstRunOnRoCE(t *testing.T) {
	SharedRoCE.Run(t, func(t *testing.T) {
		wantSelftest(t, "ipoibd selftest --device rxe0", "", "rxe0:1, RoCE", "all in order")
	})
}

// wantSelftest runs a script that ends in a self-test, which should fail at the
// named step, or with "" at none.
func wantSelftest(t *testing.T, script, step string, phrases ...string) {
	t.Helper()
	output, err := guestRoot.try("%s", script)
	t.Logf("%s\n%s", script, output)
	failed := regexp.MustCompile(`(?m)^(\w+) +FAILED`).FindStringSubmatch(output)
	if (err == nil) != (step == "") || (failed == nil) != (step == "") || failed != nil && failed[1] != step {
		t.Errorf("want a failure at %q, got %q and %v", step, failed, err)
	}
	wantPhrases(t, output, phrases...)
}

// fullMembers lists the groups that an adapter's port receives.
func fullMembers(t *testing.T, adapter int) []string {
	records := Shell(t, "saquery -C iblab0 --smkey 1 MCMR --gid fe80::200:0:0:%d01", adapter+1)
	var groups []string
	for _, m := range regexp.MustCompile(`(?s)MGID\.+(\S+).*?JoinState\.+0x(\w)`).FindAllStringSubmatch(records, -1) {
		if strings.ContainsAny(m[2], "19") {
			groups = append(groups, m[1])
		}
	}
	slices.Sort(groups)
	return groups
}

// testSelftestBeside tries the ports of a daemon and of the kernel's interface. A
// leave of any group that they are in would cut them off from it.
func testSelftestBeside(t *testing.T, ours, linux *machine) {
	awaitContact(t, ours, linux)
	before := [][]string{fullMembers(t, 1), fullMembers(t, 2)}
	wantSelftest(t, "ipoibd selftest --device iblab2", "", "InfiniBand", "2044 bytes", "65520 bytes", "all in order")
	wantSelftest(t, "ipoibd selftest --device iblab1 --json", "", `"ok": true`, `"node_guid": "0x`, `"kernel": "6.`, "libibverbs.so")
	for n, groups := range before {
		after := fullMembers(t, n+1)
		if !slices.Contains(groups, "ff12:401b:ffff::ffff:ffff") || !slices.Equal(after, groups) {
			t.Errorf("iblab%d was in %v, and is now in %v", n+1, groups, after)
		}
	}
}

func testSelftestFailures(t *testing.T) {
	const selftest = " ipoibd selftest --device iblab4"
	wantSelftest(t, "ulimit -l 8192; setpriv --bounding-set -ipc_lock"+selftest, "memory", "limit is 8192 KiB", "ulimit -l")
	wantSelftest(t, "labctl sm stop;"+selftest, "join", "subnet manager")
	wantSelftest(t, "labctl port 4 down;"+selftest, "port", "no physical link", "check the cable")
	wantSelftest(t, "labctl port 4 up;"+selftest, "port", "a subnet manager", "opensm")
}

// wantProbe runs `ipoibd probe`, and compares what it finds over UD and RC, as in
// "ICMP 2044, ACK 65520".
func (m *machine) wantProbe(t *testing.T, arguments, want string, sound bool) ipoib.Probe {
	t.Helper()
	output, err := m.try("ipoibd probe --json %s", arguments)
	var found ipoib.Probe
	if json.NewDecoder(strings.NewReader(output)).Decode(&found) != nil {
		t.Fatalf("probe %s: %v\n%s", arguments, err, output)
	}
	ud, rc := found.Transports[0], found.Transports[1]
	if got := fmt.Sprintf("%s %d, %s %d", ud.Method, ud.LargestBytes, rc.Method, rc.LargestBytes); got != want || (err == nil) != sound {
		t.Errorf("probe %s: want %s, got %v and\n%s", arguments, want, err, output)
	}
	return found
}

func testProbes(t *testing.T, ours, other, linux *machine) {
	if r := ours.wantProbe(t, other.v4+" --rdma", "echo 2044, ACK 65520", true).RDMA; r == nil || r.WriteMbps <= 0 || r.ReadMbps <= 0 {
		t.Errorf("RDMA: %+v", r)
	}
	ours.wantProbe(t, linux.v6, "ICMP 2044, ACK 65520", true)

	// Of these bytes the BTH, IPoIB and the ICRC take 20, and UD's DETH 8 more.
	Shell(t, "labctl limit 1 1500")
	linux.run(t, "echo 1 >/proc/sys/net/ipv4/icmp_echo_ignore_all")
	found := ours.wantProbe(t, linux.v4, "ARP 1472, ACK 1480", false)
	wantPhrases(t, fmt.Sprint(found.Faults), "more than 1472 bytes", "promises 2044", "ibtracert")
	awaitContact(t, ours, linux)
}
