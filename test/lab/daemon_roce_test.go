//go:build lab

package lab

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"ipoibd/ipoib"
	"ipoibd/test/stream"
)

const echoPort = 7

// TestDaemonOnRoCE has a daemon on Linux's rxe in the guest, and at the other end
// of its cable a daemon in each mode on the embedded adapter.
func TestDaemonOnRoCE(t *testing.T) {
	cable := &machine{netns: fmt.Sprint("ipoibd-lab-", os.Getpid())}
	embedded := map[ipoib.Mode]*machine{ipoib.Datagram: numbered(11), ipoib.Connected: numbered(12)}
	if !InGuest() {
		startEmbedded(t, cable, embedded)
	}
	checkTransports(t, Guest{Options: "--tap " + cable.netns + ":tap0"}.Run(t, func(t *testing.T) {
		capture := guestRoot.background(t, "tcpdump -Z root --immediate-mode -U -s 256 -i eth0 -w /dev/shm/%s udp", wireFile)
		capture.await(t, "listening on")
		ours := daemonMachine(t, 2, "--set roce.traffic_class=104")
		if port := ours.status(t).Port; port.Device != "rxe0" || port.GID != "::ffff:192.0.2.2" {
			t.Errorf("chose the port %+v", port)
		}
		for _, mode := range bothModes {
			ours.setMode(t, mode)
			for _, theirs := range bothModes {
				t.Run(fmt.Sprintf("%s,embedded_%s", mode, theirs), func(t *testing.T) {
					testEchoes(t, ours, embedded[theirs], transportOf(mode), transportOf(theirs))
				})
			}
		}
		// Where the modes differ, TCP has datagram mode's MSS and one direction is on RC.
		if c := ours.status(t).Counters; c["tx_super_packets"] == 0 || c["rx_super_packets"] == 0 {
			t.Errorf("%d super-packets left whole, and %d came whole", c["tx_super_packets"], c["rx_super_packets"])
		}
		wantPhrases(t, ours.run(t, "ipoibd probe --rdma %s", embedded[ipoib.Datagram].v4), "read back as written")
		comparePorts(t, "rxe0")
		t.Run("ChangedGID", func(t *testing.T) { testChangedGID(t, ours, embedded[ipoib.Connected]) })
		capture.stop()
		Shell(t, "cp /dev/shm/%s .", wireFile)
		checkTrafficClass(t, 104)
	}))
}

// checkTrafficClass looks at the datagrams and RC SENDs that the guest has sent. An ACK
// has the class of the connection's opener.
func checkTrafficClass(t *testing.T, class int) {
	const sent = "src 192.0.2.2 and udp dst port 4791 and (udp[8] <= 4 or udp[8] == 0x64)"
	count := func(relation string) string {
		return Shell(t, "tcpdump -nr /dev/shm/%s '%s and ip[1] %s %d' 2>/dev/null | wc -l", wireFile, sent, relation, class)
	}
	if right, wrong := count("=="), count("!="); right == "0" || wrong != "0" {
		t.Errorf("%s packets have traffic class %d, and %s another", right, class, wrong)
	}
}

func startEmbedded(t *testing.T, cable *machine, machines map[ipoib.Mode]*machine) {
	prepare(t)
	t.Setenv("PATH", binaries+string(filepath.ListSeparator)+os.Getenv("PATH"))
	cable.addNamespace(t)
	cable.ip(t, "tuntap add tap0 mode tap\nlink set tap0 up")
	for mode, m := range machines {
		underlay := strings.Replace(m.v4, "10.0.0.", "192.0.2.", 1)
		cable.ip(t, "address add %s/24 dev tap0", underlay)
		m.netns = cable.netns + "-" + string(mode)
		cable.background(t, "%s --foreground --config /dev/null --underlay %s --mode %s --set probe.rdma=1", m.prepare(t), underlay, mode)
		m.serveEchoes(t)
	}
}

// serveEchoes sends back what it gets, over UDP and TCP.
func (m *machine) serveEchoes(t *testing.T) {
	var listener net.Listener
	m.inside(t, func() (err error) {
		listener, err = net.ListenTCP("tcp", &net.TCPAddr{Port: echoPort})
		return err
	})
	in := m.listenAt(t, netip.AddrPortFrom(netip.IPv6Unspecified(), echoPort))
	t.Cleanup(func() {
		listener.Close()
		in.Close()
	})
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			n, from, err := in.ReadFromUDP(buffer)
			if err != nil {
				return
			}
			_, _ = in.WriteToUDP(buffer[:n], from) // The asker tells.
		}
	}()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.Copy(conn, conn) // The asker tells.
			conn.Close()
		}
	}()
}

func testEchoes(t *testing.T, ours, remote *machine, out, back string) {
	for _, ip := range remote.addresses() {
		eventually(t, "an answer from "+ip, func() bool {
			_, err := ours.try("ping -n -c 1 -W 1 -s 1200 %s", ip)
			return err == nil
		})
		conn := ours.dial(t, "tcp", netip.AddrPortFrom(netip.MustParseAddr(ip), echoPort)).(*net.TCPConn)
		check(t, conn.SetDeadline(time.Now().Add(2*patience)))
		sent := make(chan stream.Digest, 1)
		go func() {
			digest, _ := stream.Upload(t.Context(), conn, transferSize, 0) // The echo tells.
			_ = conn.CloseWrite()
			sent <- digest
		}()
		got, err := stream.Download(conn)
		if conn.Close(); err != nil || got != <-sent || got.Bytes != transferSize {
			t.Fatalf("TCP to %s and back: got %v: %v", ip, got, err)
		}
	}
	echoed := func(conn net.Conn, text string) bool {
		must(conn.Write([]byte(text)))
		return inbox{UDPConn: conn.(*net.UDPConn)}.got([]byte(text), patience)
	}
	conn := ours.dial(t, "udp", netip.AddrPortFrom(netip.MustParseAddr(remote.v4), echoPort))
	defer conn.Close()
	counter := "rx_" + strings.ToLower(back) + "_packets"
	eventually(t, "both ends to settle", func() bool {
		before := ours.status(t).Counters[counter]
		return echoed(conn, "ready?") && ours.status(t).Counters[counter] > before && ours.peer(t, remote).Transport == out
	})
	// The second shows that the capture has had the first.
	if !echoed(conn, markText) || !echoed(conn, "done") {
		t.Fatal("a datagram was not returned")
	}
	expectOnWire(t, conn.LocalAddr(), conn.RemoteAddr(), out, 0xffff)
	expectOnWire(t, conn.RemoteAddr(), conn.LocalAddr(), back, 0xffff)
}

// testChangedGID renumbers the Ethernet under connections in both directions.
func testChangedGID(t *testing.T, ours, remote *machine) {
	guestRoot.ip(t, "address delete 192.0.2.2/24 dev eth0\naddress add 192.0.2.3/24 dev eth0")
	eventually(t, "the new GID", func() bool {
		status := ours.status(t)
		return status.Up && status.Port.GID == "::ffff:192.0.2.3"
	})
	testEchoes(t, ours, remote, "RC", "RC")
}

// rxe goes with its Ethernet device, but only once its last user has let go.
func TestDaemonEndsWithItsAdapter(t *testing.T) {
	SharedRoCE.Run(t, func(t *testing.T) {
		daemon := guestRoot.background(t, "ipoibd up ib0 --foreground --device rxe1")
		daemon.await(t, "link is up")
		guestRoot.ip(t, "link delete roce1")
		daemon.await(t, "rxe1:1")
		if err := daemon.command.Wait(); daemon.command.ProcessState.ExitCode() != 1 {
			t.Errorf("the daemon ended with %v, want status 1", err)
		}
		wantPhrases(t, daemon.output(), "was removed", "start again")
		eventually(t, "the adapter to go", func() bool { return Shell(t, "rdma link show") == "" })
	})
}
