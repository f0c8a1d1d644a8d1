// Stream sends and receives the traffic of package stream, for scripts.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"ipoibd/test/stream"
)

const usage = `usage: stream COMMAND [OPTION]... ADDRESS:PORT

  send      numbered UDP datagrams, until -count, -time or a signal
  receive   one such stream; prints its fate, and fails unless it is perfect
  upload    bytes over TCP, until -count, -time or a signal; prints their digest
  download  one such transfer; prints its digest

The two that listen say so on standard error when they are ready.

`

var (
	size    = flag.Int("size", 1200, "bytes in a datagram")
	rate    = flag.Int("rate", 0, "datagrams a second (2000 by default), or bytes a second (no bound by default)")
	count   = flag.Int("count", 0, "datagrams or bytes to send; 0 for no bound")
	limit   = flag.Duration("time", 0, "stop sending or receiving after this long; 0 for never")
	device  = flag.String("device", "ib0", "the interface on which to join a multicast address")
	useJSON = flag.Bool("json", false, "print the outcome as JSON")
)

var commands = map[string]func(ctx context.Context, address string) error{
	"send": send, "receive": receive, "upload": upload, "download": download,
}

func main() {
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flag.PrintDefaults()
	}
	if len(os.Args) < 2 || flag.CommandLine.Parse(os.Args[2:]) != nil || flag.NArg() != 1 || commands[os.Args[1]] == nil {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(commands[os.Args[1]]); err != nil {
		fmt.Fprintln(os.Stderr, "stream:", err)
		os.Exit(1)
	}
}

func run(command func(context.Context, string) error) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal kills.
	if *limit > 0 {
		defer time.AfterFunc(*limit, stop).Stop()
	}
	return command(ctx, flag.Arg(0))
}

func show(outcome any) {
	if *useJSON {
		_ = json.NewEncoder(os.Stdout).Encode(outcome)
	} else {
		fmt.Println(outcome)
	}
}

func send(ctx context.Context, address string) error {
	const defaultRate = 2000
	conn, err := net.Dial("udp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	spec := stream.Spec{Size: *size, Rate: *rate, Count: *count}
	if spec.Rate == 0 {
		spec.Rate = defaultRate
	}
	_, err = stream.Send(ctx, conn, spec)
	return err
}

func receive(ctx context.Context, address string) error {
	local, err := net.ResolveUDPAddr("udp", address)
	if err != nil {
		return err
	}
	conn, err := stream.Listen(local, *device)
	if err != nil {
		return err
	}
	defer conn.Close()
	fmt.Fprintln(os.Stderr, "listening on", address)
	report, err := stream.Receive(ctx, conn)
	show(report)
	if err == nil && !report.Perfect() {
		return errors.New("the stream did not arrive as it was sent")
	}
	return err
}

func upload(ctx context.Context, address string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	digest, err := stream.Upload(ctx, conn, int64(*count), int64(*rate))
	show(digest)
	return err
}

func download(ctx context.Context, address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	fmt.Fprintln(os.Stderr, "listening on", address)
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	digest, err := stream.Download(conn)
	show(digest)
	return err
}
