package control

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestChoose(t *testing.T) {
	here0, here1 := &Client{Name: "ib0", PID: 1}, &Client{Name: "ib1", PID: 2}
	away0, alsoAway0, away2 := &Client{Name: "ib0", PID: 3, Away: true}, &Client{Name: "ib0", PID: 4, Away: true}, &Client{Name: "ib2", PID: 5, Away: true}
	for _, c := range []struct {
		clients    []*Client
		name, want string
	}{
		{nil, "", "start one with `ipoibd up ib0`"},
		{[]*Client{here0}, "", "process 1"},
		{[]*Client{here0}, "ib9", `no daemon is running for "ib9" in this network namespace: use ib0`},
		{[]*Client{here0, here1}, "", "name one of ib0, ib1"},
		{[]*Client{here0, here1}, "ib1", "process 2"},
		{[]*Client{here0, away0, away2}, "", "process 1"},
		{[]*Client{here0, away0, alsoAway0}, "ib0", "process 1"},
		{[]*Client{here0, away2}, "ib2", "process 5"},
		{[]*Client{away0}, "", "process 3"},
		{[]*Client{away0, alsoAway0}, "ib0", "choose one with --netns"},
	} {
		client, err := Choose(c.clients, c.name)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint("process ", client.PID)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%q among %s: got %s, want %s", c.name, names(c.clients), got, c.want)
		}
	}
}

func TestOnlyWellFormedListenersAreListed(t *testing.T) {
	const listener, connection = "0: 00000002 00000000 00010000 0001 01 7 ", "0: 00000003 00000000 00000000 0001 03 8 "
	got, err := parseSockets(strings.NewReader(strings.Join([]string{
		"Num RefCount Protocol Flags Type St Inode Path",
		listener + "@ipoibd/here/ib0.8001/A", listener + "@ipoibd/here/ib0.8001/A", connection + "@ipoibd/here/ib1/B",
		listener + "@ipoibd/away/ib0/C", listener + "@ipoibd/there/ib0/D", listener + "@ipoibd/here/\x1b[2J/E",
		listener + "@ipoibd/here/ib0", listener + "/run/other", listener,
	}, "\n")))
	want := []socket{{"@ipoibd/away/ib0/C", "ib0", Away}, {"@ipoibd/here/ib0.8001/A", "ib0.8001", Here}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestWhoMayBeADaemon(t *testing.T) {
	self := uint32(os.Geteuid())
	for uid, want := range map[uint32]bool{0: true, self: true, self + 1: false} {
		if got := mayBeDaemon(&unix.Ucred{Uid: uid, Pid: int32(os.Getpid())}); got != want {
			t.Errorf("user %d: got %v", uid, got)
		}
	}
	for status, want := range map[string]bool{
		"Uid:\t7\t7\t7\t7\nCapEff:\t0000000000001000\n": true,
		"Uid:\t7\t7\t7\t7\nCapEff:\t0000000000002000\n": false,
		"Uid:\t7\t0\t0\t0\nCapEff:\t000001ffffffffff\n": false, // It has since run su.
		"Uid:\t8\t8\t8\t8\nCapEff:\t0000000000001000\n": false, // The PID was reused.
		"": false,
	} {
		if got := administersNetwork(status, 7); got != want {
			t.Errorf("%q: got %v", status, got)
		}
	}
}
