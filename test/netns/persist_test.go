package netns

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

// The topology is twoHosts throughout this file.

// furnish hangs on ib0 what an operator might.
func (h *host) furnish() {
	h.t.Helper()
	for _, command := range []string{
		"ip address add 10.9.0.1/24 dev ib0", "ip route add 10.8.0.0/16 via 10.0.0.2", "ip link set ib0 txqueuelen 777",
		"tc qdisc replace dev ib0 root pfifo limit 123", "ip link add vx0 type vxlan id 1 dev ib0 dstport 4789",
	} {
		h.run(command)
	}
}

func (h *host) furniture() string {
	h.t.Helper()
	return strings.ReplaceAll(h.run("ip -4 -oneline address show dev ib0")+h.run("ip -4 route show dev ib0")+h.run("tc qdisc show dev ib0"), " linkdown", "") +
		fmt.Sprint(strings.Contains(h.run("ip link show ib0"), "qlen 777"), h.link("vx0") != nil)
}

func TestAPersistentDeviceOutlivesItsDaemon(t *testing.T) {
	t.Parallel()
	for _, options := range []string{"--set persist=1", "--set persist=1 --ethernet"} {
		t.Run(options, func(t *testing.T) {
			t.Parallel()
			a, b := twoHosts(t, jumbo)
			b.up()
			d := a.up(options)
			a.furnish()
			before := a.furniture()
			stays := func() {
				t.Helper()
				eventually(t, func() error {
					return expect(strings.Contains(a.run("ip link show ib0"), "NO-CARRIER"), "ib0 has a carrier")
				})
				if now := a.furniture(); now != before {
					t.Fatalf("ib0 had:\n%s\nand now has:\n%s", before, now)
				}
			}

			d.kill()
			stays()
			a.try("ipoibd up ib0", options, "--underlay eht0").refused(exitFailed, "eht0")
			a.try("ipoibd up ib0", options, "--underlay eth0 --set metrics.listen=192.0.2.99:1").refused(exitFailed, "metrics")
			stays()

			d = a.up(options)
			a.ping(b.ip4)
			b.ping(a.ip6)
			d.signal(syscall.SIGUSR2)
			must(t, expect(d.exit() == 0, "%v ended badly on SIGUSR2", d))
			stays()
			a.run("ipoibd down")
			must(t, expect(a.link("ib0") == nil, "the device outlived `down`"))

			a.up(options).stop()
			must(t, expect(a.link("ib0") == nil, "the device outlived SIGTERM"))
		})
	}
}

func TestANewAddressInTheFileMakesANewDevice(t *testing.T) {
	t.Parallel()
	a, _ := twoHosts(t, jumbo)
	a.saveTunables("net.ipoib.ib0.address = 10.0.0.1/24\n")
	d := a.serve(raceBinary(), "ib0", "--underlay eth0 --set persist=1").ready()
	a.saveTunables("net.ipoib.ib0.address = 10.0.0.7/24\n")
	d.signal(syscall.SIGUSR2)
	must(t, expect(d.exit() == 0 && a.link("ib0") == nil, "the old address has stayed"))
}

func TestAnotherProgramsDeviceIsAdoptedAndLeft(t *testing.T) {
	t.Parallel()
	a, b := twoHosts(t, jumbo)
	b.up()
	a.run("ip tuntap add ib0 mode tun pi")
	a.addAddress("ib0", a.ip4)
	a.try("ipoibd up ib0 --underlay eth0 --ethernet").refused(exitFailed, "as a TUN", "without --ethernet")
	d := a.serve(raceBinary(), "ib0", "--underlay eth0").ready()
	a.ping(b.ip4)
	a.run("ipoibd down")
	d.exit()
	a.try("ipoibd down ib0").refused(exitFailed, "no daemon is running")
	a.mentions(a.run("ip address show ib0"), subnetOf(a.ip4))
}
