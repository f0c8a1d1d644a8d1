package netns

import (
	"bytes"
	"os"
	"path/filepath"
)

// ID identifies a namespace without holding it open. The zero ID is the same as
// no other.
type ID struct{ file os.FileInfo }

// CurrentID identifies the calling thread's namespace.
func CurrentID() ID {
	file, _ := os.Stat("/proc/thread-self/ns/net")
	return ID{file}
}

// Is reports whether the two are one namespace.
func (id ID) Is(other ID) bool { return os.SameFile(id.file, other.file) }

// Names returns the paths of the namespace's names in `ip netns`. A symbolic
// link is no name: it does not hold the namespace, and is often made for one
// command.
func (id ID) Names() []string {
	resolved, err := filepath.EvalSymlinks(folder)
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(resolved)
	var names []string
	for _, entry := range entries {
		path := filepath.Join(resolved, entry.Name())
		if info, err := os.Lstat(path); err == nil && os.SameFile(info, id.file) {
			names = append(names, path)
		}
	}
	return names
}

// InUse reports whether any program but this one runs in the namespace.
func (id ID) InUse() bool {
	self, _ := os.ReadFile("/proc/self/comm")
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		if info, err := os.Stat(process + "/ns/net"); err != nil || !os.SameFile(info, id.file) {
			continue
		}
		if program, err := os.ReadFile(process + "/comm"); err == nil && !bytes.Equal(program, self) {
			return true
		}
	}
	return false
}
