package api

import (
	"fmt"
	"slices"
	"strings"
)

// maxNameLen is IFNAMSIZ less the final zero.
const maxNameLen = 15

// CheckName says why name cannot be an interface's, if it cannot.
func CheckName(name string) error {
	forbidden := func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune("/:%", r) }
	var why string
	switch {
	case name == "":
		why = "it is empty; give a name"
	case strings.ContainsFunc(name, forbidden):
		why = "use printable ASCII without spaces, '/', ':' or '%',"
	case len(name) > maxNameLen:
		why = fmt.Sprintf("it is too long; use at most %d characters,", maxNameLen)
	case slices.Contains([]string{".", "..", "all", "default"}, name):
		why = "the kernel reserves it; choose another name,"
	default:
		return nil
	}
	return fmt.Errorf("%.80q cannot name an interface: %s such as ib0", name, why)
}
