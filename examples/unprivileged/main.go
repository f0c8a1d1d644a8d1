// Unprivileged runs two IPoIB interfaces in one process, each under a network stack
// of its own, and fetches a page over HTTP in each mode. It needs no privilege, no
// /dev/net/tun and no RDMA hardware:
//
//	cd examples/unprivileged && go run .
//
// It is a module of its own, so that ipoibd does not depend on gVisor.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.zx2c4.com/wireguard/tun/netstack"

	"ipoibd/ipoib"
)

const (
	// mtu is connected mode's. In datagram mode the interface cuts TCP to fit.
	mtu      = 65520
	pageSize = 4 << 20
)

// node is an interface, and the stack that dials and listens over it.
type node struct {
	*ipoib.Interface
	stack *netstack.Net
	ip    netip.Addr
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	server, err := open("ib0", "127.47.92.1", netip.MustParsePrefix("10.0.0.1/24"))
	if err != nil {
		return err
	}
	defer server.Close()
	client, err := open("ib1", "127.47.92.2", netip.MustParsePrefix("10.0.0.2/24"))
	if err != nil {
		return err
	}
	defer client.Close()
	if err := errors.Join(server.WaitUp(ctx), client.WaitUp(ctx)); err != nil {
		return err
	}

	page := make([]byte, pageSize)
	rand.Read(page)
	listener, err := server.stack.ListenTCP(&net.TCPAddr{Port: 80})
	if err != nil {
		return err
	}
	web := &http.Server{
		Handler:           http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(page) }),
		ReadHeaderTimeout: 10 * time.Second,
	}
	defer web.Close()
	go func() { _ = web.Serve(listener) }() // A failure shows in the fetch.

	for _, mode := range []ipoib.Mode{ipoib.Datagram, ipoib.Connected} {
		if err := fetchIn(ctx, mode, client, server, page); err != nil {
			return fmt.Errorf("%s mode: %w", mode, err)
		}
	}
	return nil
}

// open puts a new stack on the embedded adapter. For an HCA, set Config.Device in
// place of Config.Underlay.
func open(name, underlay string, address netip.Prefix) (*node, error) {
	device, stack, err := netstack.CreateNetTUN([]netip.Addr{address.Addr()}, nil, mtu)
	if err != nil {
		return nil, err
	}
	iface, err := ipoib.Open(ipoib.Config{
		Name:      name,
		Underlay:  underlay,
		TUN:       device, // the interface closes it, even if Open fails
		Addresses: []netip.Prefix{address},
	})
	if err != nil {
		return nil, err
	}
	return &node{iface, stack, address.Addr()}, nil
}

// fetchIn switches both nodes to mode, fetches the page, and checks that the mode's
// transport carried it.
func fetchIn(ctx context.Context, mode ipoib.Mode, client, server *node, page []byte) error {
	for _, n := range []*node{client, server} {
		if _, err := n.SetMode(ctx, mode); err != nil {
			return err
		}
	}
	before, err := client.Status()
	if err != nil {
		return err
	}
	body, err := client.get(ctx, "http://"+server.ip.String())
	if err != nil {
		return err
	}
	if !bytes.Equal(body, page) {
		return errors.New("the page arrived damaged")
	}
	after, err := client.Status()
	if err != nil {
		return err
	}
	ud := after.Counters["rx_ud_packets"] - before.Counters["rx_ud_packets"]
	rc := after.Counters["rx_rc_packets"] - before.Counters["rx_rc_packets"]
	fmt.Printf("%s mode: fetched %d bytes in %d UD and %d RC packets\n", mode, len(body), ud, rc)

	wanted, other := ud, rc
	if mode == ipoib.Connected {
		wanted, other = rc, ud
	}
	if wanted < pageSize/mtu || other >= wanted {
		return errors.New("the page took the wrong transport")
	}
	return nil
}

func (n *node) get(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	client := http.Client{Transport: &http.Transport{DialContext: n.stack.DialContext, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}
