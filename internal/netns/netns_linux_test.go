package netns

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"ipoibd/internal/nstest"
)

func TestDoEntersAndComesBack(t *testing.T) {
	nstest.Enter(t)
	handle, there := Current(), CurrentID()
	defer handle.Close()
	nstest.Enter(t)
	here := CurrentID()
	if here.Is(there) {
		t.Fatal("two namespaces have one ID")
	}
	named := func(name string) func(func() error) error {
		return func(do func() error) error { return Do(name, do) }
	}
	for name, c := range map[string]struct {
		run  func(func() error) error
		want ID
	}{
		"a path":       {named(fmt.Sprint("/proc/self/fd/", int(handle.fd))), there},
		"no name":      {named(""), here},
		"a handle":     {handle.Do, there},
		"a nil handle": {(*Handle)(nil).Do, here},
	} {
		var got ID
		err := c.run(func() error {
			got = CurrentID()
			return io.EOF
		})
		if !errors.Is(err, io.EOF) || !got.Is(c.want) || !CurrentID().Is(here) {
			t.Errorf("%s: error %v, ran in the right namespace: %t, came back: %t", name, err, got.Is(c.want), CurrentID().Is(here))
		}
	}
}

func TestBadNamespaces(t *testing.T) {
	for name, want := range map[string]string{"no-such-namespace": "ip netns add", t.TempDir(): "not a network namespace"} {
		err := Do(name, func() error { return nil })
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error %v, want %q", name, err, want)
		}
	}
}
