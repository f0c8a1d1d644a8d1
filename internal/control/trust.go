package control

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func isRootOrSelf(uid uint32) bool { return uid == 0 || int(uid) == os.Geteuid() }

// mayBeDaemon reports whether a listener is to be believed. Another user's is
// believed only if it has the right to make interfaces here in any case.
func mayBeDaemon(peer *unix.Ucred) bool {
	if isRootOrSelf(peer.Uid) {
		return true
	}
	// Anyone has every capability in a user namespace of their own making, so
	// the process must be in ours. Its map of IDs shows that to any reader.
	ours, err1 := os.ReadFile("/proc/self/uid_map")
	theirs, err2 := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", peer.Pid))
	status, err3 := os.ReadFile(fmt.Sprintf("/proc/%d/status", peer.Pid))
	return cmp.Or(err1, err2, err3) == nil && bytes.Equal(ours, theirs) && administersNetwork(string(status), peer.Uid)
}

// administersNetwork reports whether /proc/PID/status shows CAP_NET_ADMIN in a
// process that is still wholly the user's, and so has run nothing set-user-ID.
func administersNetwork(status string, uid uint32) bool {
	var sameUser, capable bool
	for line := range strings.Lines(status) {
		switch field, value, _ := strings.Cut(line, ":"); field {
		case "Uid":
			sameUser = slices.Equal(slices.Compact(strings.Fields(value)), []string{fmt.Sprint(uid)})
		case "CapEff":
			set, err := strconv.ParseUint(strings.TrimSpace(value), 16, 64)
			capable = err == nil && set&(1<<unix.CAP_NET_ADMIN) != 0
		}
	}
	return sameUser && capable
}
