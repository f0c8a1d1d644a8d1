package netdev

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/nstest"
	"ipoibd/internal/packet"
	pt "ipoibd/internal/packet/packettest"
	"ipoibd/internal/stats"
	"ipoibd/tun"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain until ", what)
		}
	}
}

// ip runs ip(8) commands in the test's namespace.
func ip(t testing.TB, commands ...string) {
	t.Helper()
	for _, command := range commands {
		out, err := exec.Command("ip", strings.Fields(command)...).CombinedOutput()
		if errors.Is(err, exec.ErrNotFound) {
			nstest.Unavailable(t, "iproute2 is not installed")
		}
		if err != nil {
			t.Fatalf("ip %s: %v: %s", command, err, out)
		}
	}
}

// sysctl changes a setting of the test's namespace.
func sysctl(t testing.TB, name, value string) {
	t.Helper()
	if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
		nstest.Unavailable(t, "cannot change the namespace's settings: %v", err)
	}
}

// newLink makes a link with a carrier, not yet prepared.
func newLink(t testing.TB, name string) (*Link, *tun.Device) {
	t.Helper()
	d, err := tun.Open(name, new(stats.Set))
	if err != nil {
		nstest.Unavailable(t, "%v", err)
	}
	t.Cleanup(func() { d.Close() })
	must(t, d.SetCarrier(true))
	l, err := Open(name)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l, d
}

func preparedLink(t testing.TB, name string, addresses ...string) (*Link, *tun.Device) {
	t.Helper()
	l, d := newLink(t, name)
	must(t, l.Prepare(2044))
	for _, a := range addresses {
		must(t, l.AddAddress(prefix(a)))
		eventually(t, "the address is usable", func() bool {
			route, _ := l.routes.get(prefix(a).Addr(), query{})
			return route.Type == unix.RTN_LOCAL
		})
	}
	l.Changed()
	return l, d
}

func wantAddresses(t *testing.T, l *Link, want ...Address) {
	t.Helper()
	if got, err := l.Addresses(); err != nil || !slices.Equal(got, want) {
		t.Errorf("addresses %v, %v; want %v", got, err, want)
	}
}

func TestPrepareWithNetAdminAlone(t *testing.T) {
	nstest.Enter(t)
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var all [2]unix.CapUserData
	must(t, unix.Capget(&header, &all[0]))
	defer func() { must(t, unix.Capset(&header, &all[0])) }()
	few := all
	few[0].Effective, few[1].Effective = 1<<unix.CAP_NET_ADMIN, 0
	must(t, unix.Capset(&header, &few[0]))

	l, _ := preparedLink(t, "ib0")
	if got, err := l.State(); err != nil || got != (State{Name: "ib0", Up: true, MTU: 2044}) {
		t.Errorf("state %+v, %v", got, err)
	}
	link, err := netlink.LinkByName("ib0")
	must(t, err)
	if a := link.Attrs(); a.TxQLen != queueLen {
		t.Errorf("queue length %d", a.TxQLen)
	}
	if qdiscs, err := netlink.QdiscList(link); err != nil || len(qdiscs) != 1 || qdiscs[0].Type() != "noqueue" {
		t.Errorf("qdiscs %v, %v", qdiscs, err)
	}
	wantAddresses(t, l)

	few[0].Effective = 0
	must(t, unix.Capset(&header, &few[0]))
	if err := l.SetMTU(4092); err == nil || !strings.Contains(err.Error(), "CAP_NET_ADMIN") {
		t.Errorf("without the privilege: %v", err)
	}
}

func TestQueueDrops(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0", "10.0.0.1/24")
	c, err := net.Dial("udp", "10.0.0.2:9")
	must(t, err)
	defer c.Close()
	for range queueLen + 100 {
		_, err := c.Write([]byte{0})
		must(t, err)
	}
	if s, err := l.State(); err != nil || s.QueueDrops != 100 {
		t.Errorf("%d drops, %v; want 100", s.QueueDrops, err)
	}
}

func TestAddresses(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0", "10.0.0.1/24", "10.0.0.1/24", "10.0.1.0/31", "fd00::1/64", "fd00::1/64")
	listed, err := l.listAddresses(netlink.FAMILY_V4)
	must(t, err)
	if got := fmt.Sprint(listed[0].Broadcast, listed[1].Broadcast); got != "10.0.0.255 <nil>" {
		t.Errorf("broadcast addresses %s", got)
	}
	for range 2 {
		must(t, l.RemoveAddress(prefix("10.0.1.0/31")))
		must(t, l.RemoveAddress(prefix("fd00::1/64")))
	}
	ip(t, "address add fd00::2/64 dev ib0 nodad", "address add 10.0.2.1 peer 10.0.2.2 dev ib0")
	wantAddresses(t, l, Address{prefix("10.0.0.1/24"), false}, Address{prefix("10.0.2.1/32"), false}, Address{prefix("fd00::2/64"), true})
	for _, bad := range []netip.Prefix{{}, prefix("0.0.0.0/8"), prefix("224.0.0.1/24"), prefix("::ffff:10.0.0.1/120")} {
		if l.AddAddress(bad) == nil {
			t.Errorf("added %v", bad)
		}
	}
}

func TestWithoutIPv6(t *testing.T) {
	nstest.Enter(t)
	linkLocal := prefix("fe80::1/64")
	small, _ := newLink(t, "ib0")
	must(t, small.SetMTU(1020))
	must(t, small.Prepare(1020))
	sysctl(t, "ipv6/conf/default/disable_ipv6", "1")
	disabled, _ := preparedLink(t, "ib1")
	for _, l := range []*Link{small, disabled} {
		if err := l.AddAddress(linkLocal); !errors.Is(err, ErrNoIPv6) {
			t.Errorf("error %v, want ErrNoIPv6", err)
		}
		must(t, l.RemoveAddress(linkLocal))
	}
}

func TestIPv6ReturnsWithTheMTU(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0")
	must(t, l.SetMTU(1020))
	must(t, l.SetMTU(2044))
	must(t, l.AddAddress(prefix("fe80::1/64")))
	wantAddresses(t, l, Address{Prefix: prefix("fe80::1/64")})
}

// icmpv6 builds a neighbour discovery packet.
func icmpv6(src, dst netip.Addr, message []byte) []byte {
	sum := ^packet.Checksum(message, packet.PseudoSum(src, dst, packet.ProtoICMPv6, len(message)))
	message[2], message[3] = byte(sum>>8), byte(sum)
	b := pt.Spec{Src: netip.AddrPortFrom(src, 0), Dst: netip.AddrPortFrom(dst, 0), Protocol: packet.ProtoICMPv6, Payload: message}.Bytes()
	b[7] = 255 // the hop limit
	return b
}

func TestAutoconfigurationAndRedirect(t *testing.T) {
	nstest.Enter(t)
	l, d := preparedLink(t, "ib0")
	self, router := addr("fe80::202:c903:1:2"), addr("fe80::1")
	must(t, l.AddAddress(netip.PrefixFrom(self, 64)))
	buf := make([]byte, 65<<10)
	eventually(t, "the kernel solicits a router", func() bool {
		p, err := d.Read(buf)
		if must(t, err); !p.Valid() {
			return false
		}
		protocol, message := p.Transport()
		return protocol == packet.ProtoICMPv6 && message[0] == 133 && p.Src() == self
	})

	d.Write(icmpv6(router, addr("ff02::1"), slices.Concat(
		[]byte{134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0},                              // a default router
		[]byte{3, 4, 64, 0xc0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0}, addr("fd00:7::").AsSlice(), // on-link, autonomous
	)))
	d.Flush()
	configured := Address{Prefix: prefix("fd00:7::202:c903:1:2/64")}
	var changes Changes
	eventually(t, "the address is announced", func() bool {
		changes |= l.Changed()
		addresses, _ := l.Addresses()
		return changes&ChangedAddresses != 0 && slices.Contains(addresses, configured)
	})
	src, far := configured.Prefix.Addr(), addr("2001:db8::1")
	wantHop(t, l, src.String(), far.String(), router.String())

	better := addr("fe80::2")
	d.Write(icmpv6(router, self, slices.Concat([]byte{137, 0, 0, 0, 0, 0, 0, 0}, better.AsSlice(), far.AsSlice())))
	d.Flush()
	l.Expire()
	wantHop(t, l, src.String(), far.String(), better.String())
}

func TestGroups(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0", "10.0.0.1/24")
	preparedLink(t, "a-15-letter-one")
	// Enough for the kernel's lists to take several reads.
	want := []netip.Addr{addr("224.0.0.1"), addr("ff02::1")}
	for i := range 150 {
		for _, group := range []string{fmt.Sprint("239.1.2.", i), fmt.Sprint("ff05::", i+1)} {
			name := []string{"ib0", "ib0", "a-15-letter-one"}[i%3]
			link, err := net.InterfaceByName(name)
			must(t, err)
			c, err := net.ListenMulticastUDP("udp", link, &net.UDPAddr{IP: net.ParseIP(group)})
			must(t, err)
			defer c.Close()
			if name == "ib0" {
				want = append(want, addr(group))
			}
		}
	}
	slices.SortFunc(want, netip.Addr.Compare)

	nstest.Enter(t) // the link must not follow the thread
	for range 2 {
		if got, err := l.Groups(); err != nil || !slices.Equal(got, want) {
			t.Fatalf("groups %v, %v; want %v", got, err, want)
		}
	}
	if s, err := l.State(); err != nil || s.Name != "ib0" {
		t.Errorf("state %+v, %v", s, err)
	}
}

func FuzzGroupLists(f *testing.F) {
	f.Add("Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n2\tib0       :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n")
	f.Add("2    ib0             ff020000000000000000000000000001     1 0000000C 0\n")
	f.Fuzz(func(t *testing.T, text string) {
		for _, group := range append(parseIGMP(text, 2), parseIGMP6(text, 2)...) {
			if !group.IsMulticast() || group.IsInterfaceLocalMulticast() {
				t.Fatalf("listed %v", group)
			}
		}
	})
}
