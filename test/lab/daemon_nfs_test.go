//go:build lab

package lab

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"ipoibd/ipoib"
)

// TestDaemonSpeedsUpAnNFSMount is what the switch is for: a mount's one TCP
// connection keeps the small segments of datagram mode, yet leaves in large messages.
func TestDaemonSpeedsUpAnNFSMount(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		const fileSize, largeMessage = 8 << 20, 30000
		client, server := daemonMachine(t, 2, "--device iblab2"), daemonMachine(t, 3, "--device iblab3")
		exported, mounted := server.serveNFS(t), t.TempDir()
		// TCP makes full super-packets at any rate if the round trip is below 2^n µs. The
		// default of half a millisecond holds on hardware, but not on a busy emulator.
		client.run(t, "echo 20 >/proc/sys/net/ipv4/tcp_tso_rtt_log")
		client.run(t, "mount -t nfs4 %s:/ %s", server.v4, mounted)
		t.Cleanup(func() { client.run(t, "umount -f %s", mounted) })

		connection := func() string { return client.run(t, "ss -Htn state established 'dport = nfs' | awk '{ print $3 }'") }
		write := func(name string) (meanMessage float64) {
			content := make([]byte, fileSize)
			_, _ = rand.Read(content) // It never fails.
			before := client.counters(t)
			check(t, os.WriteFile(filepath.Join(mounted, name), content, 0o644)) // NFS flushes on close
			sent := before.until(client.counters(t))
			if !bytes.Equal(must(os.ReadFile(filepath.Join(exported, name))), content) {
				t.Errorf("%s arrived damaged", name)
			}
			t.Logf("%s: %.0f datagrams and %.0f RC messages, of %.0f bytes on average",
				name, sent["tx_ud_packets"], sent["tx_rc_packets"], sent.meanMessage())
			return sent.meanMessage()
		}

		if mean := write("before"); mean > 2044 {
			t.Fatalf("datagram mode sent messages of %.0f bytes", mean)
		}
		opened := connection()
		for _, m := range []*machine{client, server} {
			m.setMode(t, ipoib.Connected)
		}
		client.awaitTransport(t, server, "RC")
		if mean := write("after"); mean < largeMessage {
			t.Errorf("after the switch, messages held only %.0f bytes", mean)
		}
		if now := connection(); now != opened || now == "" {
			t.Errorf("the mount's connection was from %q, and is now from %q", opened, now)
		}
	})
}

// serveNFS exports a new folder over NFSv4 with the kernel's server, until the test ends.
func (m *machine) serveNFS(t *testing.T) (folder string) {
	folder = t.TempDir()
	t.Cleanup(func() { m.run(t, "rpc.nfsd 0; exportfs -ua; umount /proc/fs/nfsd %s", folder) })
	m.run(t, `modprobe -a nfsd nfsv4 tcp_diag
		mkdir -p /var/lib/nfs/v4recovery
		touch /var/lib/nfs/etab
		mount -t tmpfs export %s
		mount -t nfsd nfsd /proc/fs/nfsd
		exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check '*:%[1]s'`, folder)
	m.background(t, "rpc.mountd --foreground --no-nfs-version 3")
	m.run(t, "rpc.nfsd --no-nfs-version 3 --grace-time 10 2") // the least; the first write waits for it
	return folder
}
