// Forwarder carries packets between a TUN device and a UDP socket, with the work
// that IPoIB over RoCEv2 needs for each byte and nothing else. scripts/bench.sh uses
// it as the ceiling for a link in user space. It has one peer and only IPv4, and no
// address resolution, acknowledgement or retransmission. It shares no code with
// ipoibd, so that it stays as fast as it is when that changes.
//
// In the shape ud, a datagram is 24 bytes of header (BTH, DETH, IPoIB), one IP packet
// with valid checksums, and a CRC-32. In the shape rc, an IP packet of up to 65520
// bytes is cut into pieces, each with a 12-byte header and a CRC-32.
package main

import (
	"flag"
	"log"
	"net/netip"

	"golang.org/x/sys/unix"
)

// batch is the number of 64 KiB buffers in one sendmmsg or recvmmsg.
const batch = 16

func main() {
	var local, remote netip.AddrPort
	flag.TextVar(&local, "local", local, "this host's IPv4 address and port")
	flag.TextVar(&remote, "remote", remote, "the peer's IPv4 address and port")
	name := flag.String("tun", "forward0", "the TUN device to make; the caller gives it an MTU and an address")
	shape := flag.String("shape", "ud", "ud or rc")
	pathMTU := flag.Int("path-mtu", 4096, "the payload of one piece in the shape rc")
	flag.Parse()
	log.SetFlags(0)
	log.SetPrefix("forwarder: ")
	switch {
	case !local.Addr().Is4() || !remote.Addr().Is4():
		log.Fatal("-local and -remote each need an IPv4 address and a port")
	case *shape != "ud" && *shape != "rc":
		log.Fatalf("-shape takes ud or rc, not %q", *shape)
	case *pathMTU < 1024 || *pathMTU > 4096:
		log.Fatal("-path-mtu takes 1024 to 4096")
	}
	rc := *shape == "rc"
	tun, sock := openTUN(*name, !rc), openUDP(local)
	forward(newSender(tun, sock, local, remote, rc, *pathMTU), newReceiver(tun, sock, remote, local, rc))
}

// forward serves both directions from one goroutine. The kernel often answers a
// packet inside the TUN write, so the answer is read with no wake-up between.
func forward(tx *sender, rx *receiver) {
	files := []unix.PollFd{{Fd: int32(tx.tun), Events: unix.POLLIN}, {Fd: int32(rx.sock), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(files, -1); err != nil {
			continue // interrupted
		}
		if got := files[1].Revents != 0 && rx.step(); got || files[0].Revents != 0 {
			tx.step()
		}
	}
}

func check(what string, err error) {
	if err != nil {
		log.Fatalf("%s: %v", what, err)
	}
}
