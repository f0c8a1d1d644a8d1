package main

import "golang.org/x/sys/unix"

// avoidHugePages keeps a kernel that uses transparent huge pages everywhere, as
// Debian's does, from making the daemon's small heap resident in steps of 2 MiB.
func avoidHugePages() {
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) // a refusal costs only memory
}
