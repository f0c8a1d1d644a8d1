package netns

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netns"
)

const (
	// patience bounds every wait for which the product promises no time. Only a
	// test that fails spends it, so it suits the slowest machine.
	patience     = 20 * time.Second
	pollInterval = 10 * time.Millisecond
)

// eventually waits until check returns nil, and fails with its last error.
func eventually(t testing.TB, check func() error) {
	t.Helper()
	within(t, patience, check)
}

// within is eventually for a time that the product promises.
func within(t testing.TB, limit time.Duration, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(limit); ; time.Sleep(pollInterval) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", limit, err)
		}
	}
}

// expect turns a condition into a check's result.
func expect(holds bool, otherwise string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(otherwise, args...)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// host is a network namespace that lasts as long as its test.
type host struct {
	t         testing.TB
	name      string // for messages
	namespace string // as `ip netns` knows it
	folder    string // for its files
	command   string // its ipoibd, if not the one under test
	// underlay is the address of eth0; ip4 and ip6 are those that up gives ib0.
	underlay, ip4, ip6 netip.Addr
}

var namespaceCount atomic.Int64

// newHost makes a host that has only lo.
func newHost(t testing.TB, name string) *host {
	t.Helper()
	needSandbox(t)
	h := &host{t: t, name: name, namespace: fmt.Sprintf("%s-%d", name, namespaceCount.Add(1)), folder: t.TempDir()}
	outside(t).run("ip netns add", h.namespace)
	t.Cleanup(func() {
		outside(t).try("ip netns delete", h.namespace) // The test may have done it.
		reports, _ := filepath.Glob(h.path(raceLog + ".*"))
		for _, report := range reports {
			text, _ := os.ReadFile(report)
			t.Errorf("%s: the race detector reports:\n%s", name, text)
		}
	})
	h.run("ip link set lo up")
	return h
}

// outside is the sandbox's own namespace, which belongs to no host.
func outside(t testing.TB) *host { return &host{t: t, name: "sandbox"} }

// path names a file of the host's own.
func (h *host) path(name string) string { return filepath.Join(h.folder, name) }

// ips lists the host's addresses on ib0, one of each family.
func (h *host) ips() []netip.Addr { return []netip.Addr{h.ip4, h.ip6} }

// number gives the host the nth addresses of the link, counting from 1.
func (h *host) number(n int) {
	h.ip4 = netip.AddrFrom4([4]byte{10, 0, 0, byte(n)})
	h.ip6 = netip.MustParseAddr(fmt.Sprintf("fd00::%d", n))
}

// inside runs do in the host's namespace. Sockets that it opens and programs that
// it starts stay there. It runs on another goroutine, so it must not call Fatal.
func (h *host) inside(do func() error) error {
	if h.namespace == "" {
		return do()
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with the goroutine.
		handle, err := netns.GetFromName(h.namespace)
		if err == nil {
			err = netns.Set(handle)
			handle.Close()
		}
		if err == nil {
			err = do()
		}
		result <- err
	}()
	return <-result
}

// The main thread cannot end, and would stay in whichever host it last visited.
func init() { runtime.LockOSThread() }

// sysctl sets one of the kernel's tunables, such as net/ipv4/ip_forward.
func (h *host) sysctl(path, value string) {
	h.t.Helper()
	must(h.t, h.inside(func() error { return os.WriteFile("/proc/sys/"+path, []byte(value), 0) }))
}

// forward makes the host a router.
func (h *host) forward() {
	h.t.Helper()
	h.sysctl("net/ipv4/ip_forward", "1")
	h.sysctl("net/ipv6/conf/all/forwarding", "1")
}

// addAddress puts an address on a device, in a /24 or a /64.
func (h *host) addAddress(device string, ip netip.Addr) {
	h.t.Helper()
	h.run("ip address add", subnetOf(ip), "dev", device)
}

// addrs parses addresses.
func addrs(texts ...string) (ips []netip.Addr) {
	for _, text := range texts {
		ips = append(ips, netip.MustParseAddr(text))
	}
	return ips
}

// familyFlag chooses an address's family for ip.
func familyFlag(ip netip.Addr) string {
	if ip.Is4() {
		return "-4"
	}
	return "-6"
}

func subnetOf(ip netip.Addr) netip.Prefix {
	if ip.Is4() {
		return netip.PrefixFrom(ip, 24)
	}
	return netip.PrefixFrom(ip, 64)
}

// cable joins two hosts with a veth pair, and waits for its carrier.
func cable(a *host, aDevice string, b *host, bDevice string, mtu int) {
	a.t.Helper()
	a.run("ip link add name", aDevice, "mtu", mtu, "type veth peer name", bDevice, "mtu", mtu, "netns", b.namespace)
	ends := []struct {
		*host
		device string
	}{{a, aDevice}, {b, bDevice}}
	for _, end := range ends {
		end.sysctl("net/ipv6/conf/"+end.device+"/accept_dad", "0")
		end.run("ip link set dev", end.device, "up")
	}
	for _, end := range ends {
		eventually(a.t, func() error {
			link := end.run("ip link show dev", end.device)
			return expect(strings.Contains(link, "state UP"), "%s: no carrier: %s", end.name, link)
		})
	}
}

// underlay describes the Ethernet under the embedded adapters.
type underlay struct {
	mtu  int
	ipv6 bool
}

// The RoCE MTU is 4096 on the one and 1024 on the other, of which IPoIB takes 4.
var (
	jumbo    = underlay{mtu: 9000}
	standard = underlay{mtu: 1500}
)

const (
	jumboUDMTU    = 4092
	standardUDMTU = 1020
	minIPv6MTU    = 1280
	connectedMTU  = 65520
)

func (u underlay) String() string {
	if u.ipv6 {
		return fmt.Sprint("IPv6-", u.mtu)
	}
	return fmt.Sprint("IPv4-", u.mtu)
}

func (u underlay) address(n int) netip.Addr {
	if u.ipv6 {
		return netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", n))
	}
	return netip.AddrFrom4([4]byte{192, 0, 2, byte(n)})
}

// join makes the nth host of the underlay, which plug must give an eth0.
func (u underlay) join(t testing.TB, name string, n int, plug func(*host)) *host {
	t.Helper()
	h := newHost(t, name)
	plug(h)
	h.configure(u, n)
	return h
}

func (h *host) configure(u underlay, n int) {
	h.t.Helper()
	h.number(n)
	h.underlay = u.address(n)
	h.addAddress("eth0", h.underlay)
}

// twoHosts makes this, with no daemon running yet:
//
//	a                                       b
//	ib0  10.0.0.1 fd00::1                   ib0  10.0.0.2 fd00::2
//	eth0 192.0.2.1 ---------- veth -------- eth0 192.0.2.2
func twoHosts(t testing.TB, u underlay) (a, b *host) {
	t.Helper()
	a = newHost(t, "a")
	b = u.join(t, "b", 2, func(b *host) { cable(a, "eth0", b, "eth0", u.mtu) })
	a.configure(u, 1)
	return a, b
}

// switchedHosts makes up to 254 hosts, numbered as in twoHosts, and their switch:
//
//	h1 eth0 ---- port1 \
//	h2 eth0 ---- port2 -- br0, in a namespace of its own
//	h3 eth0 ---- port3 /
func switchedHosts(t testing.TB, u underlay, count int) (hosts []*host, bridge *host) {
	t.Helper()
	bridge = newHost(t, "switch")
	bridge.run("ip link add br0 up type bridge mcast_snooping 0")
	for n := 1; n <= count; n++ {
		hosts = append(hosts, u.join(t, fmt.Sprint("h", n), n, func(h *host) {
			port := fmt.Sprint("port", n)
			cable(h, "eth0", bridge, port, u.mtu)
			bridge.run("ip link set", port, "master br0")
		}))
	}
	return hosts, bridge
}

// threeHosts is switchedHosts on a jumbo underlay.
func threeHosts(t testing.TB) (a, b, c *host) {
	t.Helper()
	hosts, _ := switchedHosts(t, jumbo, 3)
	return hosts[0], hosts[1], hosts[2]
}

// firewall adds rules to the host's nftables.
func (h *host) firewall(ruleset string) {
	h.t.Helper()
	must(h.t, os.WriteFile(h.path("ruleset"), []byte(ruleset+"\n"), 0o600))
	h.run("nft -f", verbatim(h.path("ruleset")))
}
