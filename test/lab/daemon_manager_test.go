//go:build lab

package lab

import (
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
)

const broadcastMGID = "ff12:401b:ffff::ffff:ffff"

// members lists the ports that the subnet administrator has in a group.
func members(t *testing.T, mgid string) string {
	t.Helper()
	return Shell(t, "saquery -C iblab0 --smkey 1 MCMR --mgid %s", mgid)
}

// TestDaemonAndTheManager has a daemon alone on its port, and one beside the kernel's ib1.
func TestDaemonAndTheManager(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		const log, sharedPort = "/run/iblab/opensm.log", "fe80::200:0:0:201"
		logged := len(must(os.ReadFile(log)))
		alone := daemonMachine(t, 10, "--device iblab2")
		kernel := linuxMachine(t, 1, ipoib.Datagram)
		shared := daemonMachine(t, 11, "--device iblab1")
		for _, m := range []*machine{alone, shared} {
			// These are the host's own traffic. They grow rare, but not this soon.
			m.run(t, "echo 0 >/proc/sys/net/ipv6/conf/%s/router_solicitations", m.link)
		}
		awaitContact(t, alone, shared)
		awaitContact(t, shared, kernel)
		// Nobody listens to these groups.
		alone.post(t, netip.MustParseAddrPort("239.8.8.1:9"), smallDatagram)
		shared.post(t, netip.MustParseAddrPort("239.8.8.2:9"), smallDatagram)
		alone.awaitReach(t, shared, shared.v4)

		t.Run("Idle", func(t *testing.T) {
			const window, allowed = 30 * time.Second, 3 // six a minute
			// Each group that a daemon has sent to is left a minute later, by one request.
			requests := func(m *machine) int {
				status := m.status(t)
				return int(status.Counters["sa_requests"]) + len(status.Groups)
			}
			aloneBefore, sharedBefore := requests(alone), requests(shared)
			time.Sleep(window)
			byAlone, byShared := requests(alone)-aloneBefore, requests(shared)-sharedBefore
			if t.Logf("in %v: %d requests alone, %d beside the kernel", window, byAlone, byShared); max(byAlone, byShared) > allowed {
				t.Error("that is too many")
			}
		})
		t.Run("KernelGoesDown", func(t *testing.T) {
			kernel.ip(t, "link set ib1 down")
			within(t, recoveryTime, "broadcasts to arrive again", func() bool { return alone.reaches(t, shared, "10.0.0.255", smallDatagram) })
			wantPhrases(t, members(t, broadcastMGID), sharedPort)
			shared.run(t, "ipoibd down")
			if left := members(t, broadcastMGID); strings.Contains(left, sharedPort) {
				t.Errorf("beside an interface that is down, the port stayed a member:\n%s", left)
			}
		})
		for line := range strings.Lines(string(must(os.ReadFile(log))[logged:])) {
			if strings.Contains(line, "ERR ") {
				t.Errorf("OpenSM logged: %s", line)
			}
		}
		t.Run("RenamedAdapter", func(t *testing.T) {
			Shell(t, "rdma dev set iblab2 name renamed")
			defer Shell(t, "rdma dev set renamed name iblab2")
			Shell(t, "echo 'down 2' >/proc/iblab/control; echo 'up 2' >/proc/iblab/control")
			eventually(t, "the link to be up under the new name", func() bool {
				status := alone.status(t)
				return status.Up && status.Port.Device == "renamed"
			})
		})
	})
}
