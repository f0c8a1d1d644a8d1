package netns

import (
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

func TestLinkLocalAddressComesFromThePortGUID(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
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
	a, b := twoHosts(t, jumbo)
	upAll([]*host{a, b})
	const mgid = "ff12:601b:ffff::1:ffab:cdef"
	ip := netip.MustParseAddr("fd00::12ab:cdef")

	b.addAddress("ib0", ip)
	b.awaitMembership(mgid, true)
	a.ping(ip)
	b.run("ip address delete", subnetOf(ip), "dev ib0")
	b.awaitMembership(mgid, false)
}

func TestAutoconfigurationFromARouter(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode ipoib.Mode) {
		a, router := twoHosts(t, jumbo)
		router.forward()
		upAll([]*host{a, router}, "--mode", mode)
		far := netip.MustParseAddr("fd01::1")
		router.run("ip address add", far, "dev lo")

		// A kernel interface's advertisements carry its link address. Those that
		// radvd sends through a TUN device do not.
		for text, linkAddress := range map[string][]byte{"fd0a::/64": unhex(t, router.status().LinkAddress), "fd0b::/64": nil} {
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
			if id, want := configured.AsSlice()[8:], a.linkLocal().AsSlice()[8:]; !slices.Equal(id, want) {
				t.Errorf("%v does not end as the link-local address does, in %x", configured, want)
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
		message = append(append(message, sourceAddress, 3, 0, 0), linkAddress...)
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
