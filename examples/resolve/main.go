// Resolve asks a running daemon how to reach an address, through package client.
//
//	go run ./examples/resolve 10.0.0.2
package main

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"

	"ipoibd/client"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: resolve IP")
	}
	ip, err := netip.ParseAddr(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	daemon, err := client.New("") // The only interface.
	if err != nil {
		log.Fatal(err)
	}
	r, err := daemon.Resolve(context.Background(), ip)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s is at GID %s, queue pair %#x, with a path MTU of %d\n", r.IP, r.GID, r.QPN, r.Path.MTU)
}
