package daemon

import (
	"bytes"
	"os"
	"path/filepath"
)

// A kernel interface goes when its namespace is deleted. The daemon's would
// instead keep the namespace alive, out of every command's reach. So the daemon
// stops when `ip netns delete` leaves the namespace with no name and no user.

// namespaceFolder is where `ip netns` keeps its names.
const namespaceFolder = "/var/run/netns"

// currentNamespace identifies the calling thread's network namespace.
func currentNamespace() os.FileInfo {
	info, _ := os.Stat("/proc/thread-self/ns/net") // Nil is the same as no other.
	return info
}

// namesOf returns the paths of a namespace's names. A symbolic link is no name:
// it does not hold the namespace, and is often made for one command.
func namesOf(namespace os.FileInfo) []string {
	folder, err := filepath.EvalSymlinks(namespaceFolder)
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(folder)
	var names []string
	for _, entry := range entries {
		path := filepath.Join(folder, entry.Name())
		if info, err := os.Lstat(path); err == nil && os.SameFile(info, namespace) {
			names = append(names, path)
		}
	}
	return names
}

// isInhabited reports whether any program but this one runs in the namespace.
func isInhabited(namespace os.FileInfo) bool {
	self, _ := os.ReadFile("/proc/self/comm")
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		if info, err := os.Stat(process + "/ns/net"); err != nil || !os.SameFile(info, namespace) {
			continue
		}
		if program, err := os.ReadFile(process + "/comm"); err == nil && !bytes.Equal(program, self) {
			return true
		}
	}
	return false
}
