package netdev

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

const procNet = "/proc/thread-self/net/"

// groupFiles are the kernel's lists of memberships, which only recent kernels
// also give over netlink. An open file keeps to the namespace it was opened in.
// Each is nil if the kernel lacks that protocol.
type groupFiles struct{ ipv4, ipv6, anycast *os.File }

func (g *groupFiles) open() (err error) {
	if _, err := os.Stat(procNet); err != nil {
		return fmt.Errorf("%w; mount /proc, where the kernel lists multicast groups", err)
	}
	for name, file := range map[string]**os.File{"igmp": &g.ipv4, "igmp6": &g.ipv6, "anycast6": &g.anycast} {
		if *file, err = os.Open(procNet + name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (g *groupFiles) close() {
	g.ipv4.Close()
	g.ipv6.Close()
	g.anycast.Close()
}

// list returns, in order, the multicast groups and anycast addresses that the host
// has joined on an interface, apart from those that never leave the host.
func (g *groupFiles) list(index int) ([]netip.Addr, error) {
	ipv4, err4 := reread(g.ipv4)
	ipv6, err6 := reread(g.ipv6)
	anycast, err := reread(g.anycast)
	if err = errors.Join(err4, err6, err); err != nil {
		return nil, fmt.Errorf("listing multicast groups: %w", err)
	}
	groups := slices.Concat(parseIGMP(ipv4, index), parseIGMP6(ipv6, index), parseList6(anycast, index))
	slices.SortFunc(groups, netip.Addr.Compare)
	return slices.Compact(groups), nil
}

func reread(f *os.File) (string, error) {
	if f == nil {
		return "", nil
	}
	text, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	return string(text), err
}

// parseIGMP reads lines that start with an interface's index, each followed by an
// indented line per group. An address is printed as a native-endian number.
func parseIGMP(text string, index int) (groups []netip.Addr) {
	ours, wanted := false, strconv.Itoa(index)
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		switch {
		case len(fields) == 0:
		case line[0] != '\t':
			ours = fields[0] == wanted
		case ours:
			number, err := strconv.ParseUint(fields[0], 16, 32)
			var raw [4]byte
			binary.NativeEndian.PutUint32(raw[:], uint32(number))
			if group := netip.AddrFrom4(raw); err == nil && group.IsMulticast() {
				groups = append(groups, group)
			}
		}
	}
	return groups
}

func parseIGMP6(text string, index int) []netip.Addr {
	return slices.DeleteFunc(parseList6(text, index), func(group netip.Addr) bool { return !leavesHost(group) })
}

// parseList6 reads lines that start with an interface's index, its name and an address.
func parseList6(text string, index int) (groups []netip.Addr) {
	wanted := strconv.Itoa(index) + " "
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, wanted) {
			continue
		}
		if fields := strings.Fields(line); len(fields) >= 3 {
			raw, err := hex.DecodeString(fields[2])
			if err == nil && len(raw) == 16 {
				groups = append(groups, netip.AddrFrom16([16]byte(raw)))
			}
		}
	}
	return groups
}

// leavesHost reports whether addr is a group of link-local scope or wider.
func leavesHost(addr netip.Addr) bool {
	const linkLocalScope = 2
	return addr.IsMulticast() && !addr.Is4In6() && (addr.Is4() || addr.As16()[1]&0xf >= linkLocalScope)
}
