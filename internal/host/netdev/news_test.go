package netdev

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/nstest"
)

func readable(fd int) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	return n > 0
}

func TestChanged(t *testing.T) {
	nstest.Enter(t)
	sysctl(t, "ipv6/conf/default/disable_ipv6", "1") // its news comes in its own time
	l, _ := preparedLink(t, "ib0")
	preparedLink(t, "other")
	_, _ = l.State() // makes the kernel announce the carrier now
	l.Changed()
	for _, step := range []struct {
		command string
		want    Changes
	}{
		{"address add 10.0.0.1/24 dev ib0", ChangedAddresses},
		{"address add 10.0.1.1/24 dev other", 0},
		{"link set other mtu 1500", 0},
		{"route add 10.9.0.0/16 dev ib0", 0},
		{"link set ib0 mtu 1500", ChangedLink | ChangedGroups},
		{"address flush dev ib0", ChangedAddresses},
		{"link set ib0 down", ChangedLink | ChangedGroups},
		{"link set ib0 name ib1", ChangedLink | ChangedGroups},
	} {
		ip(t, step.command)
		if !readable(l.Fd()) {
			t.Errorf("%s: no news", step.command)
		}
		if got := l.Changed(); got != step.want {
			t.Errorf("%s: changes %03b, want %03b", step.command, got, step.want)
		}
	}
	if s, err := l.State(); err != nil || s.Name != "ib1" || s.Up || s.MTU != 1500 {
		t.Errorf("state %+v, %v", s, err)
	}

	ip(t, "link delete ib1")
	if l.Changed()&ChangedLink == 0 || readable(l.Fd()) {
		t.Error("the deletion was not taken in")
	}
	_, err := l.State()
	for _, err := range []error{err, l.SetMTU(1500), l.AddAddress(prefix("10.0.0.1/24"))} {
		if !errors.Is(err, ErrGone) {
			t.Errorf("error %v, want ErrGone", err)
		}
	}
}

func TestJoinIsAnnounced(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0")
	if unix.SetsockoptInt(l.Fd(), unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, groupIPv6Memberships) != nil {
		t.Skip("this kernel does not announce memberships")
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(fd)
	for _, option := range []int{unix.IP_ADD_MEMBERSHIP, unix.IP_DROP_MEMBERSHIP} {
		must(t, unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, option, &unix.IPMreqn{Multiaddr: [4]byte{239, 1, 1, 1}, Ifindex: int32(l.index)}))
		changes := l.Changed()
		groups, err := l.Groups()
		must(t, err)
		if changes&ChangedGroups == 0 || slices.Contains(groups, addr("239.1.1.1")) != (option == unix.IP_ADD_MEMBERSHIP) {
			t.Errorf("changes %03b, groups %v", changes, groups)
		}
	}
}

func TestLostNewsReportsEverything(t *testing.T) {
	nstest.Enter(t)
	l, _ := preparedLink(t, "ib0")
	other, _ := preparedLink(t, "other")
	must(t, unix.SetsockoptInt(l.Fd(), unix.SOL_SOCKET, unix.SO_RCVBUF, 1))
	for i := range byte(50) {
		must(t, other.AddAddress(netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, i, 1}), 24)))
	}
	if got := l.Changed(); got != changedAll {
		t.Errorf("changes %03b", got)
	}
}

func FuzzNews(f *testing.F) {
	message := nl.NewNetlinkRequest(unix.RTM_NEWLINK, 0)
	message.AddData(&nl.IfInfomsg{IfInfomsg: unix.IfInfomsg{Index: 2}})
	f.Add(slices.Repeat(message.Serialize(), 2))
	f.Fuzz(func(t *testing.T, b []byte) {
		if changes, rerouted := readNews(b, 2); changes&^ChangedGroups != 0 && !rerouted {
			t.Fatalf("changes %03b left the next hops alone", changes)
		}
	})
}
