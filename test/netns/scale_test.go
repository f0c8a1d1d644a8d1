package netns

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"ipoibd/ipoib"
)

// The memory that the product promises, in KiB.
const (
	residentLimit = 96 << 10
	peerCostLimit = 64
)

// memory returns a figure of /proc/PID/status, such as VmHWM, in KiB.
func (d *daemon) memory(field string) (kib int) {
	t := d.host.t
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.cmd.Process.Pid))
	must(t, err)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	_, err = fmt.Sscan(rest, &kib)
	must(t, err)
	return kib
}

// mesh is a cluster in which each host has one socket, and talks to the others'.
type mesh struct {
	t       testing.TB
	hosts   []*host
	sockets []*net.UDPConn
	round   byte

	mu    sync.Mutex
	heard map[meshGreeting]bool
}

type meshGreeting struct {
	from, to netip.Addr
	round    byte
}

const meshPort = 9000

func newMesh(hosts []*host) *mesh {
	m := &mesh{t: hosts[0].t, hosts: hosts, heard: map[meshGreeting]bool{}}
	for _, h := range hosts {
		socket := h.listenUDP(netip.AddrPortFrom(h.ip4, meshPort))
		m.sockets = append(m.sockets, socket)
		go func() {
			for round := make([]byte, 1); ; {
				_, from, err := socket.ReadFromUDPAddrPort(round)
				if err != nil {
					return
				}
				m.mu.Lock()
				m.heard[meshGreeting{from.Addr(), h.ip4, round[0]}] = true
				m.mu.Unlock()
			}
		}()
	}
	return m
}

func (m *mesh) greet(from int, to *host) {
	m.t.Helper()
	message := make([]byte, 1000)
	message[0] = m.round
	_, err := m.sockets[from].WriteToUDPAddrPort(message, netip.AddrPortFrom(to.ip4, meshPort))
	must(m.t, err)
}

// talk has each host send a datagram to the next so many round a ring, again and
// again until it has arrived.
func (m *mesh) talk(reach int) {
	m.t.Helper()
	const timeToArrive = 200 * time.Millisecond
	m.round++
	eventually(m.t, func() (err error) {
		for i, from := range m.hosts {
			for step := 1; step <= reach; step++ {
				to := m.hosts[(i+step)%len(m.hosts)]
				m.mu.Lock()
				heard := m.heard[meshGreeting{from.ip4, to.ip4, m.round}]
				m.mu.Unlock()
				if !heard {
					m.greet(i, to)
					err = fmt.Errorf("nothing from %s reaches %s", from.name, to.name)
				}
			}
		}
		if err != nil {
			time.Sleep(timeToArrive)
		}
		return err
	})
}

// switchAll asks every host at once, and waits until all have moved every peer.
func (m *mesh) switchAll(mode ipoib.Mode) {
	m.t.Helper()
	start := time.Now()
	var commands []*process
	for _, h := range m.hosts {
		commands = append(commands, h.spawn("ipoibd mode --json", mode))
	}
	late := 0
	for _, command := range commands {
		must(m.t, command.wait().failure())
		late += len(decode[ipoib.Switch](m.t, command.stdout.String()).Unanswered)
	}
	m.t.Logf("all switched to %s in %v, with %d peers late", mode, time.Since(start).Round(time.Millisecond), late)
	m.awaitMode(mode)
}

// awaitMode waits until every host has the mode's transport to, and from, all others.
func (m *mesh) awaitMode(mode ipoib.Mode) {
	m.t.Helper()
	peers, queuePairs := len(m.hosts)-1, 1
	if mode == connected {
		queuePairs += 2 * peers
	}
	for i, h := range m.hosts {
		eventually(m.t, func() error {
			status, moved := h.status(), 0
			for _, p := range status.Peers {
				if p.Transport == transportOf(mode) {
					moved++
				}
			}
			if moved < peers {
				// A starved machine can make a host give a peer up, until it next sends.
				for _, to := range m.hosts {
					m.greet(i, to)
				}
			}
			return expect(moved == peers && status.QueuePairs == queuePairs,
				"%s has %d peers on %s and %d queue pairs", h.name, moved, transportOf(mode), status.QueuePairs)
		})
	}
}

// pinNeighbours gives the hosts permanent entries for each other on the underlay.
// Linux's limit on the other kind, which all namespaces share, fits only 32 hosts.
func pinNeighbours(hosts []*host) {
	var batch strings.Builder
	for _, h := range hosts {
		fmt.Fprintln(&batch, "neighbour replace", h.underlay, "lladdr", h.link("eth0").HardwareAddr, "dev eth0 nud permanent")
	}
	file := hosts[0].path("neighbours")
	must(hosts[0].t, os.WriteFile(file, []byte(batch.String()), 0o600))
	for _, h := range hosts {
		h.run("ip -batch", verbatim(file))
	}
}

// The topology is switchedHosts. The test has the machine to itself.
func TestSixtyFourHostsSwitchTogether(t *testing.T) {
	const count = 64
	hosts, _ := switchedHosts(t, jumbo, count)
	pinNeighbours(hosts)
	daemons := upPlain(hosts, "--mode connected --set cm.idle_timeout=1h")
	m := newMesh(hosts)

	// One daemon's figure moves in steps larger than a peer, so this takes the mean.
	// It counts garbage and first use of fixed buffers too, and so errs on the high side.
	meanPrivate := func() (kib float64) {
		for _, d := range daemons {
			kib += float64(d.memory("RssAnon")) / count
		}
		return kib
	}
	const ringPeers = 2
	m.talk(1)
	for _, h := range hosts {
		h.awaitQueuePairs(1 + ringPeers)
	}
	inRing := meanPrivate()
	m.talk(count - 1)
	m.awaitMode(connected)
	m.talk(count - 1)
	inMesh := meanPrivate()
	cost := (inMesh - inRing) / (count - 1 - ringPeers)
	t.Logf("a daemon's private memory is %.0f KiB in a ring and %.0f KiB in the mesh: %.1f KiB for a further peer", inRing, inMesh, cost)
	if cost >= peerCostLimit {
		t.Errorf("a peer must cost less than %d KiB", peerCostLimit)
	}

	for _, mode := range []ipoib.Mode{datagram, connected} {
		m.switchAll(mode)
		m.talk(count - 1)
	}

	peak, work := 0, time.Duration(0)
	for _, d := range daemons {
		work += d.processorTime() / count
		peak = max(peak, d.memory("VmHWM"))
	}
	t.Logf("the largest daemon peaked at %.1f MiB resident, and the mean one used %v of processor time", float64(peak)/1024, work.Round(time.Millisecond))
	if peak > residentLimit {
		t.Errorf("that is more than %d MiB", residentLimit>>10)
	}
	// They also stop together.
	for _, d := range daemons {
		d.signal(syscall.SIGTERM)
	}
	for _, d := range daemons {
		if d.exit() != 0 {
			t.Errorf("%v ended badly on SIGTERM: %v", d, d.cmd.ProcessState)
		}
	}
}
