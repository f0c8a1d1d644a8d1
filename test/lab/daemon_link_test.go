//go:build lab

package lab

import (
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/ipoib"
)

// ipLink is two daemons and Linux. Beyond ours and beyond Linux lies an Ethernet
// with one more host.
type ipLink struct {
	ours, second, linux     *machine
	behindOurs, behindLinux *machine
}

// TestDaemonAsIPLink gives the daemon an adapter on which Linux can connect to it.
func TestDaemonAsIPLink(t *testing.T) {
	SharedSubnet.Run(t, func(t *testing.T) {
		l := ipLink{
			linux:  linuxMachine(t, 0, ipoib.Datagram),
			ours:   daemonMachine(t, 2, "--device iblab4 --set cm.qp1=1"),
			second: daemonMachine(t, 3, "--device iblab2"),
		}
		l.ours.ping(t, l.linux.v4)
		l.behindOurs, l.behindLinux = l.ours.addEthernet(t, 1), l.linux.addEthernet(t, 2)
		for round, mode := range bothModes {
			t.Run(string(mode), func(t *testing.T) {
				l.ours.setMode(t, mode)
				l.second.setMode(t, mode)
				l.linux.setMode(t, mode)
				awaitContact(t, l.ours, l.linux)
				t.Run("Routing", l.testRouting)
				t.Run("Groups", l.testGroups)
				t.Run("EmptyGroup", func(t *testing.T) { l.testEmptyGroup(t, round) })
				t.Run("IPv6", func(t *testing.T) { l.testIPv6(t, round) })
				t.Run("MovedAddress", func(t *testing.T) { l.testMovedAddress(t, round) })
				t.Run("DuplicateAddress", l.testDuplicateAddress)
				t.Run("Unreachable", l.testUnreachable)
			})
		}
		t.Run("MTU", l.testMTU)
	})
}

// addEthernet makes m the router of 10.N.0.0/24 and fd0N::/64, and returns the
// host there.
func (m *machine) addEthernet(t *testing.T, n int) *machine {
	far := &machine{netns: fmt.Sprint("far", n), link: "eth0", v4: fmt.Sprintf("10.%d.0.2", n), v6: fmt.Sprintf("fd0%d::2", n)}
	far.addNamespace(t)
	m.ip(t, `link add eth0 mtu 9000 type veth peer name eth0 mtu 9000 netns %s
		address add 10.%d.0.1/24 dev eth0
		address add fd0%[2]d::1/64 dev eth0 nodad
		link set eth0 up`, far.netns, n)
	far.ip(t, `address add %s/24 dev eth0
		address add %s/64 dev eth0 nodad
		link set eth0 up
		route add default via 10.%d.0.1
		route add default via fd0%[3]d::1`, far.v4, far.v6, n)
	m.run(t, "cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding")
	return far
}

// routes adds routes for the length of a test.
func (m *machine) routes(t *testing.T, routes ...string) {
	m.ip(t, "route add %s", strings.Join(routes, "\nroute add "))
	t.Cleanup(func() { m.ip(t, "route delete %s", strings.Join(routes, "\nroute delete ")) })
}

func (l ipLink) testRouting(t *testing.T) {
	l.linux.routes(t, "10.1.0.0/24 via "+l.ours.v4, "fd01::/64 via "+l.ours.v6)
	l.ours.routes(t, "default via "+l.linux.v4, "default via fe80::200:0:0:101 dev "+l.ours.link)
	awaitContact(t, l.ours, l.behindLinux)
	awaitContact(t, l.behindOurs, l.behindLinux)
	for family := range l.ours.addresses() {
		l.behindOurs.transfer(t, l.behindLinux, l.behindLinux.addresses()[family])
		l.behindLinux.transfer(t, l.behindOurs, l.behindOurs.addresses()[family])
	}

	// A rule turns what we forward toward another gateway, which has the same addresses.
	l.second.ip(t, "address add %s/32 dev lo\naddress add %s/128 dev lo", l.behindLinux.v4, l.behindLinux.v6)
	defer l.second.ip(t, "address delete %s/32 dev lo\naddress delete %s/128 dev lo", l.behindLinux.v4, l.behindLinux.v6)
	l.ours.routes(t, "default table 7 via "+l.second.v4, "default table 7 via "+l.second.v6)
	for family, flag := range []string{"-4", "-6"} {
		source, target := l.behindOurs.addresses()[family], l.behindLinux.addresses()[family]
		l.ours.run(t, "ip %s rule add from %s table 7", flag, source)
		l.behindOurs.awaitReach(t, l.second, target)
		l.ours.awaitReach(t, l.behindLinux, target)
		l.ours.run(t, "ip %s rule delete from %s table 7", flag, source)
		l.behindOurs.awaitReach(t, l.behindLinux, target)
	}
}

func (l ipLink) testGroups(t *testing.T) {
	const large = 8000
	for _, group := range []string{"255.255.255.255", "10.0.0.255", "239.1.2.3", "ff05::1:2"} {
		atLinux := l.linux.listen(t, group)
		atSecond, atOurs := l.second.listenAt(t, atLinux.address), l.ours.listen(t, group)
		l.ours.awaitDelivery(t, atLinux, smallDatagram)
		l.ours.awaitDelivery(t, atSecond, smallDatagram)
		payload := l.ours.post(t, atLinux.address, large)
		for _, in := range []inbox{atLinux, atSecond} {
			if !in.got(payload, patience) || in.got(payload, tryTime/5) {
				t.Errorf("%d bytes to %s did not reach each member once", large, group)
			}
		}
		l.linux.awaitDelivery(t, atOurs, smallDatagram)
		// In connected mode Linux drops what exceeds a datagram.
		if l.ours.status(t).Mode == ipoib.Datagram {
			l.linux.awaitDelivery(t, atOurs, large)
		}
		atLinux.Close()
		atSecond.Close()
		atOurs.Close()
	}

	isMember := func() bool {
		return strings.Contains(Shell(t, "saquery -C iblab0 MCMR --mgid ff12:401b:ffff::f04:404"), "ff12:401b:ffff::f04:404")
	}
	in := l.ours.listen(t, "239.4.4.4")
	eventually(t, "the subnet administrator to hear of a join", isMember)
	in.Close()
	eventually(t, "the subnet administrator to hear of a leave", func() bool { return !isMember() })
}

func (l ipLink) testEmptyGroup(t *testing.T, round int) {
	const packets = 100
	log := l.ours.log(t)
	for _, group := range []string{fmt.Sprint("239.9.9.", round), fmt.Sprint("ff05::9:", round)} {
		address := netip.AddrPortFrom(netip.MustParseAddr(group), 9999)
		out := l.ours.dial(t, "udp", address)
		want := l.ours.status(t).Counters["tx_multicast_packets"] + packets
		for range packets {
			must(out.Write([]byte("anyone?")))
		}
		eventually(t, "each to leave", func() bool { return l.ours.status(t).Counters["tx_multicast_packets"] >= want })
		out.Close()
		in := l.linux.listenAt(t, address)
		within(t, 5*time.Second, "a late listener to be served", func() bool {
			return in.got(l.ours.post(t, address, smallDatagram), tryTime/5)
		})
		in.Close()
	}
	if added := strings.TrimPrefix(l.ours.log(t), log); added != "" {
		t.Errorf("the daemon logged:\n%s", added)
	}
}

func (l ipLink) testIPv6(t *testing.T, round int) {
	const linkLocal = "fe80::200:0:0:301" // from the port's GUID, as Linux makes it
	if got := l.second.linkLocal(t); got != linkLocal {
		t.Errorf("the link-local address is %s", got)
	}
	l.linux.ping(t, linkLocal+"%ib0")

	prefix := netip.MustParsePrefix(fmt.Sprintf("fd1%d::/64", round))
	l.linux.routes(t, prefix.String()+" dev ib0")
	l.linux.advertise(t, prefix)
	automatic := prefix.Addr().String() + "200:0:0:301"
	eventually(t, "the address "+automatic, func() bool { return strings.Contains(l.second.ip(t, "address show"), automatic) })
	l.linux.awaitReach(t, l.second, automatic)
	l.second.ping(t, "-I "+automatic+" "+l.behindLinux.v6)
}

// advertise sends a router advertisement with the kernel's own link address.
func (m *machine) advertise(t *testing.T, prefix netip.Prefix) {
	m.tellAllNodes(t, "86000000"+"40000708"+"0000000000000000"+ // a default router for half an hour
		"01030000"+hex.EncodeToString(m.hardwareAddress(t))+ // the 24-byte source option
		"030440c0"+"00000e10"+"00000e10"+"00000000"+hex.EncodeToString(prefix.Addr().AsSlice()))
}

// hardwareAddress is the link address of Linux's interface.
func (m *machine) hardwareAddress(t *testing.T) (address net.HardwareAddr) {
	m.inside(t, func() error {
		address = must(net.InterfaceByName(m.link)).HardwareAddr
		return nil
	})
	return address
}

// tellAllNodes has Linux send a neighbour discovery message, given in hexadecimal.
func (m *machine) tellAllNodes(t *testing.T, message string) {
	m.inside(t, func() error {
		link := must(net.InterfaceByName(m.link))
		fd := must(unix.Socket(unix.AF_INET6, unix.SOCK_RAW, unix.IPPROTO_ICMPV6))
		defer unix.Close(fd)
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255); err != nil {
			return err
		}
		return unix.Sendto(fd, must(hex.DecodeString(message)), 0,
			&unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(link.Index)})
	})
}

func (l ipLink) testMovedAddress(t *testing.T, round int) {
	for _, prefix := range []string{fmt.Sprintf("10.0.0.10%d/24", round), fmt.Sprintf("fd00::10%d/64", round)} {
		ip, _, _ := strings.Cut(prefix, "/")
		move := func(from, to, third *machine) {
			t.Helper()
			third.awaitReach(t, from, ip)
			in := to.listen(t, ip)
			defer in.Close()
			from.ip(t, "address delete %s dev %s", prefix, from.link)
			if to == l.linux {
				to.takeOver(t, prefix)
			} else {
				to.ip(t, "address add %s dev %s", prefix, to.link)
			}
			within(t, time.Second, third.link+" to follow "+ip+" to "+to.link, func() bool {
				return in.got(third.post(t, in.address, smallDatagram), tryTime/5)
			})
		}
		l.linux.ip(t, "address add %s dev ib0", prefix)
		move(l.linux, l.ours, l.second)
		move(l.ours, l.second, l.linux)
		move(l.second, l.linux, l.ours)
		l.linux.ip(t, "address delete %s dev ib0", prefix)
	}
}

// takeOver adds an address to Linux's interface and announces it, as keepalived does.
func (m *machine) takeOver(t *testing.T, prefix string) {
	ip := netip.MustParsePrefix(prefix).Addr()
	if ip.Is4() {
		m.ip(t, "address add %s dev %s", prefix, m.link)
		// arping prints its heading before it sends, and then lingers for a second.
		m.background(t, "stdbuf -oL arping -U -c 1 -I %s %s", m.link, ip).await(t, "ARPING")
		return
	}
	m.ip(t, "address add %s dev %s nodad", prefix, m.link)
	m.tellAllNodes(t, "88000000"+"20000000"+hex.EncodeToString(ip.AsSlice())+ // a neighbour advertisement that overrides
		"02030000"+hex.EncodeToString(m.hardwareAddress(t)))
}

func (l ipLink) testDuplicateAddress(t *testing.T) {
	// Linux finds that we have its new address.
	l.linux.ip(t, "address add %s/64 dev ib0", l.ours.v6)
	eventually(t, "Linux to give way", func() bool { return strings.Contains(l.linux.ip(t, "address show ib0"), "dadfailed") })
	l.linux.ip(t, "address delete %s/64 dev ib0", l.ours.v6)

	// We find that Linux has ours.
	rival := l.linux.hardwareAddress(t)
	for prefix, flags := range map[string]string{"10.0.0.77/24": "", "fd00::77/64": "nodad"} {
		l.linux.ip(t, "address add %s dev ib0 %s", prefix, flags)
		ip, _, _ := strings.Cut(prefix, "/")
		l.second.awaitReach(t, l.linux, ip)
		l.ours.ip(t, "address add %s dev %s", prefix, l.ours.link)
		eventually(t, prefix+" to be reported", func() bool {
			for _, a := range l.ours.status(t).Addresses {
				if a.Address.String() == prefix && a.DuplicateOf == rival.String() {
					return true
				}
			}
			return false
		})
		wantPhrases(t, l.ours.log(t), "duplicate address")
		l.ours.ip(t, "address delete %s dev %s", prefix, l.ours.link)
		l.linux.ip(t, "address delete %s dev ib0", prefix)
	}
}

// testUnreachable has a neighbour that dies, and beside it one that never lived.
func (l ipLink) testUnreachable(t *testing.T) {
	l.ours.run(t, "ipoibd sysctl neigh.reachable_time=300ms neigh.retrans_time=200ms")
	defer l.ours.run(t, "ipoibd sysctl neigh.reachable_time=30s neigh.retrans_time=1s")
	l.linux.ip(t, "address add 10.0.0.88/24 dev ib0\naddress add fd00::88/64 dev ib0 nodad")
	l.ours.awaitReach(t, l.linux, "10.0.0.88")
	l.ours.awaitReach(t, l.linux, "fd00::88")
	l.linux.ip(t, "address delete 10.0.0.88/24 dev ib0\naddress delete fd00::88/64 dev ib0")
	pings := map[*job]string{}
	for ip, words := range map[string]string{
		"10.0.0.88": "Host Unreachable", "10.0.0.89": "Host Unreachable",
		"fd00::88": "Address unreachable", "fd00::89": "Address unreachable",
	} {
		pings[l.ours.background(t, "ping -n -i 0.2 %s", ip)] = words
	}
	for ping, words := range pings {
		ping.await(t, words)
	}
}

// testMTU has daemons in connected mode, of which only one can be connected to.
func (l ipLink) testMTU(t *testing.T) {
	l.ours.setMode(t, ipoib.Connected)
	l.second.setMode(t, ipoib.Connected)
	l.linux.setMode(t, ipoib.Connected)
	bulk := func(a, b *machine) {
		t.Helper()
		for family := range a.addresses() {
			a.transfer(t, b, b.addresses()[family])
			b.transfer(t, a, a.addresses()[family])
		}
	}
	awaitContact(t, l.ours, l.linux)
	l.ours.awaitTransport(t, l.linux, "RC")
	l.ours.ping(t, "-M do -s 65000 "+l.linux.v4)
	l.linux.ping(t, "-M do -s 65000 "+l.ours.v6)
	bulk(l.second, l.linux)

	// Linux's MTU is now below what comes over its connections.
	l.linux.setMode(t, ipoib.Datagram)
	awaitContact(t, l.ours, l.linux)
	l.ours.ping(t, "-s 9000 "+l.linux.v4)
	bulk(l.ours, l.linux)

	// This Linux always accepts connections, so a daemon plays the datagram-only host.
	l.ours.run(t, "ipoibd sysctl cm.accept=0")
	l.second.awaitTransport(t, l.ours, "UD")
	eventually(t, "a permanent reason", func() bool { return strings.Contains(l.second.peer(t, l.ours).Reason, "cm.accept=0") })
	l.second.ping(t, "-M dont -s 9000 "+l.ours.v4)
	for ip, words := range map[string]string{l.ours.v4: "Frag needed and DF set (mtu = 2044)", l.ours.v6: "Packet too big: mtu=2044"} {
		output, _ := l.second.try("ping -n -c 1 -W 20 -M do -s 9000 %s", ip)
		wantPhrases(t, output, words)
	}
	bulk(l.second, l.ours)
	l.linux.setMode(t, ipoib.Connected)
	bulk(l.ours, l.linux)

	l.ours.ip(t, "link set %s mtu 1400", l.ours.link)
	eventually(t, "the operator's MTU", func() bool { return l.ours.status(t).MTU == 1400 })
	bulk(l.ours, l.linux)
	l.ours.setMode(t, ipoib.Datagram)
	l.ours.ip(t, "link set %s mtu 9000", l.ours.link)
	eventually(t, "the mode's limit", func() bool { return strings.Contains(l.ours.ip(t, "link show %s", l.ours.link), "mtu 2044") })
}
