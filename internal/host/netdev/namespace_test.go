package netdev

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/vishvananda/netns"

	"ipoibd/internal/nstest"
)

func TestInNamespace(t *testing.T) {
	nstest.Enter(t)
	preparedLink(t, "ib0")
	there, err := netns.Get()
	must(t, err)
	defer there.Close()
	nstest.Enter(t)

	var l *Link
	open := func() (err error) {
		l, err = Open("ib0")
		return err
	}
	if InNamespace("", open) == nil {
		t.Error("found another namespace's link")
	}
	path := fmt.Sprint("/proc/self/fd/", int(there))
	must(t, InNamespace(path, open))
	defer l.Close()
	must(t, l.SetMTU(4092))
	if s, err := l.State(); err != nil || s.MTU != 4092 {
		t.Errorf("state %+v, %v", s, err)
	}
	if err := InNamespace(path, func() error { return errors.ErrUnsupported }); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("error %v, want the function's", err)
	}
}

func TestBadNamespaces(t *testing.T) {
	for name, want := range map[string]string{"no-such-namespace": "ip netns add", t.TempDir(): "not a network namespace"} {
		err := InNamespace(name, func() error { return nil })
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error %v, want %q", name, err, want)
		}
	}
}
