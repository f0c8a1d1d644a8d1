package control

import (
	"cmp"
	"errors"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Sockets are os.Files, which give deadlines and a Close that interrupts a
// Read as package net does, without its resolver and so without cgo.

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// openSocket makes a stream socket in the calling thread's network namespace.
func openSocket(address string, setUp func(fd int, address unix.Sockaddr) error) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err := setUp(fd, &unix.SockaddrUnix{Name: address}); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), address), nil
}

// connect fails with EAGAIN if the listener's backlog is full.
func connect(address string) (*os.File, error) { return openSocket(address, unix.Connect) }

func listen(address string) (*os.File, error) {
	return openSocket(address, func(fd int, address unix.Sockaddr) error {
		if err := unix.Bind(fd, address); err != nil {
			return err
		}
		return unix.Listen(fd, math.MaxUint16) // The kernel cuts it to net.core.somaxconn.
	})
}

// accept waits for a connection, and returns os.ErrClosed once the listener is closed.
func accept(listener *os.File) (*os.File, error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	var conn int
	closed := raw.Read(func(fd uintptr) bool {
		conn, _, err = unix.Accept4(int(fd), socketFlags)
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case closed != nil:
		return nil, os.ErrClosed
	case err != nil:
		return nil, err
	}
	return os.NewFile(uintptr(conn), listener.Name()), nil
}

// credentials returns who the kernel says is at the other end.
func credentials(conn *os.File) (*unix.Ucred, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var peer *unix.Ucred
	var sockErr error
	err = raw.Control(func(fd uintptr) {
		peer, sockErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return peer, cmp.Or(err, sockErr)
}
