package netns

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/ipoib"
)

// The topology is twoHosts throughout this file.

func unhex(t *testing.T, text string) []byte {
	t.Helper()
	bytes, err := hex.DecodeString(strings.NewReplacer("0x", "", ":", "").Replace(text))
	must(t, err)
	return bytes
}

// awaitDAD waits until the kernel lets the host use all of its addresses.
func (h *host) awaitDAD() {
	h.t.Helper()
	eventually(h.t, func() error {
		tentative := h.run("ip -6 address show tentative")
		return expect(tentative == "", "%s still has:\n%s", h.name, tentative)
	})
}

func TestLinkLocalAddressComesFromThePortGUID(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, b := twoHosts(t, jumbo)
		upAll([]*host{a, b}, "--mode", mode)

		const universalBit = 0x02
		want := [16]byte{0xfe, 0x80}
		copy(want[8:], unhex(t, b.status().Port.GUID))
		want[8] |= universalBit
		if got := b.linkLocal(); got != netip.AddrFrom16(want) {
			t.Errorf("the link-local address is %v, want %v", got, netip.AddrFrom16(want))
		}
		a.ping(b.linkLocal().WithZone("ib0"))
	})
}

func TestSolicitedNodeGroupsFollowAddresses(t *testing.T) {
	t.Parallel()
	onBothSides(t, func(t *testing.T) {
		t.Parallel()
		a, b := twoHosts(t, jumbo)
		upAll([]*host{a, b})
		const mgid = "ff12:601b:ffff::1:ffab:cdef"
		ip := netip.MustParseAddr("fd00::12ab:cdef")

		b.addAddress("ib0", ip)
		b.awaitMembership(mgid, true)
		b.awaitDAD()
		a.ping(ip)
		b.run("ip address delete", subnetOf(ip), "dev ib0")
		b.awaitMembership(mgid, false)
	})
}

func TestAutoconfigurationFromARouter(t *testing.T) {
	inEverySetup(t, func(t *testing.T, mode ipoib.Mode) {
		a, router := twoHosts(t, jumbo)
		router.forward()
		upAll([]*host{a, router}, "--mode", mode)
		far := netip.MustParseAddr("fd01::1")
		router.run("ip address add", far, "dev lo")

		// A kernel interface's advertisements carry its link address, and those on
		// Ethernet a MAC. Those that radvd sends through a TUN device have neither.
		own := cmp.Or(router.status().MAC, router.status().LinkAddress)
		for text, linkAddress := range map[string][]byte{"fd0a::/64": unhex(t, own), "fd0b::/64": nil} {
			prefix := netip.MustParsePrefix(text)
			router.run("ip route add", prefix, "dev ib0")
			router.advertise(prefix, linkAddress)

			var configured netip.Addr
			eventually(t, func() error {
				addresses := a.status().Addresses
				i := slices.IndexFunc(addresses, func(s ipoib.AddressStatus) bool { return prefix.Contains(s.Address.Addr()) })
				if i >= 0 {
					configured = addresses[i].Address.Addr()
				}
				return expect(i >= 0, "a has no address in %v: %v", prefix, addresses)
			})
			want := a.linkLocal().AsSlice()[8:]
			if mac := a.link("ib0").HardwareAddr; isEthernet(t) {
				want = []byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
				a.awaitDAD()
			}
			if !slices.Equal(configured.AsSlice()[8:], want) {
				t.Errorf("%v does not end in %x", configured, want)
			}
			a.mentions(a.run("ip -6 route show default"), router.linkLocal(), "dev ib0")
			a.ping(far, "-I", configured)
		}
	})
}

// advertise sends one router advertisement (RFC 4861) on ib0.
func (h *host) advertise(prefix netip.Prefix, linkAddress []byte) {
	h.t.Helper()
	const (
		routerAdvertisement, sourceAddress, prefixInformation = 134, 1, 3
		onLinkAndAutonomous, hopLimit, lifetime               = 0xc0, 64, 250
	)
	message := []byte{routerAdvertisement, 0, 0, 0, hopLimit, 0, 0, lifetime, 15: 0}
	if linkAddress != nil {
		units := (2 + len(linkAddress) + 7) / 8
		message = append(message, sourceAddress, byte(units))
		message = append(append(message, make([]byte, 8*units-2-len(linkAddress))...), linkAddress...)
	}
	message = append(message, prefixInformation, 4, byte(prefix.Bits()), onLinkAndAutonomous)
	for _, field := range []uint32{lifetime, lifetime, 0} {
		message = binary.BigEndian.AppendUint32(message, field)
	}
	message = append(message, prefix.Addr().AsSlice()...)

	allNodes := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(h.link("ib0").Index)}
	must(h.t, h.inside(func() error {
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255), unix.Sendto(fd, message, 0, allNodes))
	}))
}
