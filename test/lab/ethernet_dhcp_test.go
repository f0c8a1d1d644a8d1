//go:build lab

package lab

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

// The reservation is for the port of iblab1, as a site would write it.
const (
	reservedID = "ff:00:00:00:00:00:02:00:00:02:c9:00:02:00:00:00:00:00:02:01"
	reservedIP = "10.0.0.77"
)

// serveDHCP runs dnsmasq, whose clients are to renew every few seconds.
func (m *machine) serveDHCP(t *testing.T) *job {
	server := m.background(t, "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro --interface=%s "+
		"--dhcp-range=10.0.0.50,10.0.0.69,2m --dhcp-option=option:T1,3 --dhcp-host=id:%s,%s", m.link, reservedID, reservedIP)
	server.await(t, "IP range")
	return server
}

var leasedAddress = regexp.MustCompile(`inet (10\.0\.0\.[567]\d)/24`)

// awaitLease returns the address that a client has put on the interface.
func (m *machine) awaitLease(t *testing.T) (ip string) {
	t.Helper()
	eventually(t, m.link+" to have a lease", func() bool {
		if found := leasedAddress.FindStringSubmatch(m.ip(t, "address show dev %s", m.link)); found != nil {
			ip = found[1]
		}
		return ip != ""
	})
	return ip
}

// manage runs a network manager that sees only the machine's namespace and one file
// of its own. It does not wait for udev where /sys is read-only.
func (m *machine) manage(t *testing.T, file, text, command string) *job {
	script := t.TempDir() + "/manager"
	check(t, os.WriteFile(script, fmt.Appendf(nil, `mount -t tmpfs run /run; umount -l /sys; mount -t sysfs sys /sys; mount -o remount,bind,ro /sys
		mkdir -p /run/dbus /run/systemd/netif "$(dirname %s)"; chown systemd-network /run/systemd/netif
		printf %q >%[1]s; chmod go-w %[1]s
		%[3]s`, file, text, command), 0o600))
	// With its first process the PID namespace ends, and all that was started in it.
	manager := m.background(t, "unshare --mount --pid --kill-child --mount-proc sh -e %s", script)
	t.Cleanup(func() { _ = manager.command.Process.Kill() }) // It may have ended.
	return manager
}

func (m *machine) runNetworkd(t *testing.T, more string) *job {
	return m.manage(t, "/run/systemd/network/ib.network",
		"[Match]\nName="+m.link+"\n[Network]\nDHCP=ipv4\nKeepConfiguration=static\n"+more, "exec /lib/systemd/systemd-networkd")
}

func (m *machine) runNetworkManager(t *testing.T) *job {
	const file = "/run/NetworkManager/system-connections/ib.nmconnection"
	return m.manage(t, file, "[connection]\nid=ib\ntype=tun\ninterface-name="+m.link+"\n[tun]\nmode=2\nvnet-hdr=true\n[ipv4]\nmethod=auto\n[ipv6]\nmethod=ignore\n",
		"chmod 600 "+file+"; dbus-daemon --system --fork; NetworkManager --debug & "+
			"until nmcli connection up ib; do sleep 1; done; wait")
}

func (m *machine) runDhclient(t *testing.T) *job {
	return m.background(t, "dhclient -d -cf /dev/null -lf %s/leases --no-pid %s", t.TempDir(), m.link)
}

func testDHCP(t *testing.T, linux *machine) {
	Shell(t, "systemd-sysusers; rm -f /etc/machine-id; systemd-machine-id-setup")
	var nodes []*machine
	for adapter := 1; adapter <= 2; adapter++ {
		m := numbered(adapter + 1)
		m.addNamespace(t)
		nodes = append(nodes, m.addDaemon(t, m.link, fmt.Sprint("--ethernet --device iblab", adapter)))
	}
	reserved, other := nodes[0], nodes[1]

	for name, start := range map[string]func(*machine, *testing.T) *job{
		"dhclient":       (*machine).runDhclient,
		"NetworkManager": (*machine).runNetworkManager,
		"networkd":       func(m *machine, t *testing.T) *job { return m.runNetworkd(t, "[DHCPv4]\nClientIdentifier=mac\n") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Cleanup(func() { reserved.run(t, "ip -4 address flush dev %s; ip link set %[1]s up", reserved.link) })
			server := linux.serveDHCP(t)
			start(reserved, t)
			if name == "dhclient" {
				start(other, t)
				if ip := other.awaitLease(t); ip == reservedIP {
					t.Errorf("%s was given another port's address", other.link)
				}
			}
			if ip := reserved.awaitLease(t); ip != reservedIP {
				t.Fatalf("the lease is %s, and not the reserved one", ip)
			}
			// A client that misses the answer to a renewal keeps its lease for a while, but
			// does not ask again so soon.
			eventually(t, "two renewals", func() bool { return strings.Count(server.output(), "DHCPACK(ib0) "+reservedIP) >= 3 })
			linux.ping(t, reservedIP)
		})
	}

	t.Run("ServerForLinux", func(t *testing.T) {
		other.ip(t, "address flush dev %s scope global\naddress add %s/24 dev %[1]s", other.link, other.v4)
		server := other.serveDHCP(t)
		t.Cleanup(func() { linux.ip(t, "address flush dev ib0 dynamic") })
		linux.runNetworkd(t, "")
		ip := linux.awaitLease(t)
		eventually(t, "a renewal", func() bool { return strings.Count(server.output(), "DHCPACK("+other.link+") "+ip) >= 2 })
	})
}
