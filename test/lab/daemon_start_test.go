//go:build lab

package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// TestDaemonStart has a subnet whose manager has not started yet.
func TestDaemonStart(t *testing.T) {
	partitions := defaultPartition +
		"Plain=0x0003 : ALL=full;\n" +
		"Fast=0x0004, ipoib, rate=16 : ALL=full;\n" +
		"Large=0x0005, ipoib, mtu=5 : ALL=full;\n"
	Guest{Options: "--fabric ib --hcas 3 --no-sm", Partitions: partitions}.Run(t, func(t *testing.T) {
		// These two wait while the refusals are tried.
		Shell(t, "labctl port 1 down")
		patient := numbered(2).foreground(t, "--device iblab1")
		impatient := guestRoot.background(t, "%s --device iblab2", numbered(4).prepare(t))
		t.Run("Refusals", testRefusals)
		t.Run("LateSubnetManager", func(t *testing.T) { testWaitingForTheFabric(t, patient, impatient) })
		if !strings.Contains(portState(0), "ACTIVE") {
			Shell(t, "labctl port 1 up; labctl sm start")
		}
		t.Run("BroadcastGroup", testBroadcastRefusals)
		t.Run("Ports", func(t *testing.T) { comparePorts(t, "iblab0", "iblab1") })
	})
}

func portState(adapter int) string { return portAttribute(adapter, "state") }

func portAttribute(adapter int, name string) string {
	return strings.TrimSpace(string(must(os.ReadFile(fmt.Sprintf("/sys/class/infiniband/iblab%d/ports/1/%s", adapter, name)))))
}

// wantRefusal runs a script that should fail with one line, and leave no interface.
func wantRefusal(t *testing.T, script string, phrases ...string) {
	t.Helper()
	before := len(must(os.ReadDir("/sys/class/net")))
	output, err := guestRoot.try("unshare -m bash -e <<'END'\n%s\nEND", script)
	if exit := new(exec.ExitError); !errors.As(err, &exit) || exit.ExitCode() > 2 {
		t.Errorf("%s: ended with %v", script, err)
	}
	// A long wait is announced.
	if first, rest, _ := strings.Cut(output, "\n"); strings.Contains(first, " is waiting for ") {
		output = rest
	}
	wantError(t, errors.New(output), phrases...)
	if after := len(must(os.ReadDir("/sys/class/net"))); after != before {
		t.Errorf("%s: left %d interfaces of %d", script, after, before)
	}
}

func testRefusals(t *testing.T) {
	const (
		up      = " ipoibd up ibd --device iblab1"
		without = "setpriv --bounding-set "
	)
	wantRefusal(t, "mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libibverbs.so.1;"+up, "libibverbs", "install")
	wantRefusal(t, "ipoibd up ibd --device mlx5_0", `no RDMA port "mlx5_0"`, "iblab0:1, iblab1:1, iblab2:1")
	wantRefusal(t, up+":2", `no RDMA port "iblab1:2"`, "iblab1:1")
	wantRefusal(t, "mknod -m 0 /run/shut c 1 3; mount --bind /run/shut /dev/infiniband/uverbs1;"+without+"-dac_override"+up,
		"no right to open /dev/infiniband/uverbs1")
	wantRefusal(t, "mount -t tmpfs none /sys/class/infiniband_mad;"+up, "modprobe ib_umad")
	wantRefusal(t, "ulimit -l 8192;"+without+"-ipc_lock"+up, "limit is 8192 KiB", "need ", "ulimit -l")
	wantRefusal(t, "ipoibd up ib1 --device iblab1", "ib1", "the kernel's own InfiniBand interface")
	wantRefusal(t, up+" --set cm.qp1=1", "ib_cm", "cm.qp1")
	wantRefusal(t, up+" --pkey 0x8000", "0x8000")
	wantRefusal(t, "ipoibd up ibd.0000 --device iblab1", "not a valid P_Key")
}

func testWaitingForTheFabric(t *testing.T, patient *machine, impatient *job) {
	patient.awaitWaiting(t, "the cable")
	wantRefusal(t, "ipoibd up ibd --device iblab1 --timeout 300ms", "gave up", "the cable")
	comparePorts(t, "iblab1", "iblab2")

	Shell(t, "labctl port 1 up")
	patient.awaitWaiting(t, "a subnet manager")
	impatient.await(t, "gave up after 15s")
	wantPhrases(t, impatient.output(), "still waiting for a subnet manager", "opensm")
	if impatient.command.Wait() == nil {
		t.Error("up gave up with status 0")
	}

	Shell(t, "labctl sm start")
	awaitContact(t, patient, linuxMachine(t, 0, "datagram"))
	if status := patient.status(t); !status.Up || status.Waiting != "" {
		t.Errorf("a link that works is waiting for %q", status.Waiting)
	}
}

func testBroadcastRefusals(t *testing.T) {
	for _, c := range []struct{ name, setUp, pkey, phrase string }{
		{"NoPKey", "", "0x8002", "P_Key 0x8002: port iblab2:1 is not in that partition"},
		{"NoGroup", "", "0x8003", "give it the ipoib flag"},
		{"Rate", "", "0x8004", "the group's rate is 100 Gb/s but the port runs at 40 Gb/s"},
		{"MTU", "ibportstate -C iblab2 -D 0 1 mtu 4", "0x8005", "the group's MTU is 4096 but the port's is 2048"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.setUp != "" {
				// The subnet manager's next sweep would undo it.
				Shell(t, "labctl sm restart --sweep 0; %s", c.setUp)
			}
			numbered(3).foreground(t, "--device iblab2 --pkey "+c.pkey).awaitWaiting(t, c.phrase)
		})
	}
	t.Run("NoAnswer", func(t *testing.T) {
		Shell(t, "labctl sm stop")
		m := numbered(3).foreground(t, "--device iblab1")
		m.awaitWaiting(t, "the broadcast group")
		Shell(t, "labctl sm start")
		eventually(t, "the link", func() bool { return m.status(t).Up })
	})
}

// comparePorts wants each field of ibstat's in `ipoibd ports`, which may add a
// remark, and on RoCE disowns those that mean nothing there.
func comparePorts(t *testing.T, devices ...string) {
	t.Helper()
	for _, device := range devices {
		ours := strings.Split(Shell(t, "ipoibd ports %s", device), "\n")
		theirs := Shell(t, "ibstat %s", device)
		wantPhrases(t, theirs, "Port GUID: 0x")
		for _, line := range strings.Split(theirs, "\n") {
			label, value, isField := strings.Cut(line, ": ")
			if isField && value == "" {
				continue
			}
			if strings.Contains(theirs, "Link layer: Ethernet") && (strings.HasSuffix(label, " lid") || strings.HasSuffix(label, "LMC")) {
				line = label + ": not applicable"
			}
			if !slices.ContainsFunc(ours, func(s string) bool { return s == line || strings.HasPrefix(s, line+" (") }) {
				t.Errorf("ports does not say %q:\n%s", line, strings.Join(ours, "\n"))
			}
		}
	}
}
