package main

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	vnetLen     = 10    // struct virtio_net_hdr
	maxUDP      = 65507 // largest UDP payload, and so the largest UDP_SEGMENT train
	maxSegments = 64    // UDP_MAX_SEGMENTS on older kernels
)

var (
	be = binary.BigEndian
	le = binary.LittleEndian
	ne = binary.NativeEndian
)

type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// cmsg holds one UDP_SEGMENT (16-bit) or UDP_GRO (32-bit) control message.
type cmsg struct {
	unix.Cmsghdr
	data [8]byte
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

// call makes a non-blocking system call and returns -1 on any error.
func call(trap uintptr, fd int, p unsafe.Pointer, n int) int {
	r, _, _ := unix.RawSyscall6(trap, uintptr(fd), uintptr(p), uintptr(n), 0, 0, 0)
	return int(r)
}

func openTUN(name string, superPackets bool) int {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	check("open TUN", err)
	ifr, err := unix.NewIfreq(name)
	check("TUN name", err)
	ifr.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	check("TUNSETIFF", unix.IoctlIfreq(fd, unix.TUNSETIFF, ifr))
	offloads := unix.TUN_F_CSUM
	if superPackets {
		offloads |= unix.TUN_F_TSO4
	}
	check("TUNSETOFFLOAD", unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, offloads))
	return fd
}

func openUDP(a netip.AddrPort) int {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	check("socket", err)
	check("IP_MTU_DISCOVER", unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO))
	check("UDP_GRO", unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1))
	for _, o := range [][2]int{{unix.SO_RCVBUFFORCE, unix.SO_RCVBUF}, {unix.SO_SNDBUFFORCE, unix.SO_SNDBUF}} {
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, o[0], 16<<20) != nil {
			check("socket buffer", unix.SetsockoptInt(fd, unix.SOL_SOCKET, o[1], 16<<20))
		}
	}
	check("bind", unix.Bind(fd, &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}))
	return fd
}
