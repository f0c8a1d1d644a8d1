// Embed opens an interface through package ipoib and switches its mode, with no
// daemon. It needs CAP_NET_ADMIN, which a namespace of one's own gives:
//
//	go build ./examples/embed && unshare -rn sh -c 'ip link set lo up && ./embed'
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"time"

	"ipoibd/ipoib"
)

func main() {
	config := ipoib.Config{Addresses: make([]netip.Prefix, 1)}
	flag.StringVar(&config.Name, "name", "ib0", "the interface's name")
	flag.StringVar(&config.Device, "device", "", "an RDMA port, such as mlx5_0:1")
	flag.StringVar(&config.Underlay, "underlay", "", "a network interface for the embedded adapter")
	flag.TextVar(&config.Addresses[0], "address", netip.MustParsePrefix("10.0.0.1/24"), "the interface's address")
	flag.Parse()
	if err := run(config); err != nil {
		log.Fatal(err)
	}
}

func run(config ipoib.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()

	iface, err := ipoib.Open(config)
	if err != nil {
		return err
	}
	defer iface.Close()
	if err := iface.WaitUp(ctx); err != nil {
		return err
	}
	status, err := iface.Status()
	if err != nil {
		return err
	}
	fmt.Printf("%s is up as %s\n", status.Name, status.LinkAddress)

	// The host's programs may use the interface throughout.
	for _, mode := range []ipoib.Mode{ipoib.Connected, ipoib.Datagram} {
		switched, err := iface.SetMode(ctx, mode)
		if err != nil {
			return err
		}
		fmt.Printf("%s mode, MTU %d\n", switched.Mode, switched.MTU)
	}
	return nil
}
