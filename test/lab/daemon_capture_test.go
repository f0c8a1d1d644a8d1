//go:build lab

package lab

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// The guest sends marked datagrams, and writes down how each should travel.
// tshark, which is too slow for the guest, then finds them in the capture.
const (
	wireFile     = "wire.pcap"
	expectedFile = "expected"
	markText     = "which transport?"
)

// captureSubnet records every packet on the InfiniBand subnet until the test ends.
func captureSubnet(t *testing.T) {
	Shell(t, "labctl capture start /dev/shm/%s", wireFile)
	t.Cleanup(func() { Shell(t, "labctl capture stop; cp /dev/shm/%s .", wireFile) })
}

// expectTransport sends a marked datagram that should travel over "UD" or "RC".
func (m *machine) expectTransport(t *testing.T, to *machine, transport string, pkey uint16) {
	t.Helper()
	in := to.listen(t, to.v4)
	defer in.Close()
	out := m.dial(t, "udp", in.address)
	defer out.Close()
	must(out.Write([]byte(markText)))
	if !in.got([]byte(markText), patience) {
		t.Fatalf("a datagram from %s did not reach %s", m.link, to.link)
	}
	expectOnWire(t, out.LocalAddr(), out.RemoteAddr(), transport, pkey)
}

func expectOnWire(t *testing.T, from, to net.Addr, transport string, pkey uint16) {
	t.Helper()
	file := must(os.OpenFile(expectedFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644))
	must(fmt.Fprintf(file, "%v to %v over %s with P_Key %#x\t%s\n", from, to, transport, pkey, t.Name()))
	check(t, file.Close())
}

// checkTransports holds the capture against what the guest expected.
func checkTransports(t *testing.T, shared string) {
	t.Helper()
	if InGuest() {
		return
	}
	transports := map[string]string{"4": "RC", "100": "UD"} // by the opcode of SEND only
	var seen []string
	for _, f := range tshark(t, filepath.Join(shared, wireFile), fmt.Sprintf("frame contains %q", markText),
		"ip.src", "udp.srcport", "ip.dst", "udp.dstport", "infiniband.bth.opcode", "infiniband.bth.p_key") {
		seen = append(seen, fmt.Sprintf("%s:%s to %s:%s over %s with P_Key %#x",
			f[0], f[1], f[2], f[3], transports[f[4]], must(strconv.ParseUint(f[5], 0, 16))))
	}
	expected, err := os.ReadFile(filepath.Join(shared, expectedFile))
	check(t, err)
	for line := range strings.Lines(string(expected)) {
		if want, test, _ := strings.Cut(strings.TrimSpace(line), "\t"); !slices.Contains(seen, want) {
			t.Errorf("%s: the capture lacks %s", test, want)
		}
	}
	if t.Failed() {
		t.Logf("it holds:\n%s", strings.Join(seen, "\n"))
	}
}

// tshark returns the innermost value of some fields, for each packet that matches.
func tshark(t *testing.T, file, filter string, fields ...string) (packets [][]string) {
	t.Helper()
	args := []string{"-n", "-r", file, "-Y", filter, "-T", "fields", "-E", "occurrence=l"}
	for _, field := range fields {
		args = append(args, "-e", field)
	}
	var complaints strings.Builder
	command := exec.Command("tshark", args...)
	command.Stderr = &complaints
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, &complaints)
	}
	for line := range strings.Lines(string(output)) {
		packets = append(packets, strings.Split(strings.TrimSuffix(line, "\n"), "\t"))
	}
	return packets
}
