//go:build lab

package lab

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

// reservedIP is for the port of an adapter.
func reservedIP(adapter int) string { return fmt.Sprint("10.0.0.7", adapter) }

// reservation is dnsmasq's option for that, by port GUID, as a site would write it.
func reservation(adapter int) string {
	return fmt.Sprintf("--dhcp-host=id:ff:00:00:00:00:00:02:00:00:02:c9:00:02:00:00:00:00:00:%02x:01,%s", adapter+1, reservedIP(adapter))
}

// serveDHCP runs dnsmasq, whose clients are to renew as often as it allows.
func (m *machine) serveDHCP(t *testing.T, options ...string) *job {
	server := m.background(t, "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro --interface=%s "+
		"--dhcp-range=10.0.0.50,10.0.0.69,2m --dhcp-option=option:T1,3 %s", m.link, strings.Join(options, " "))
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
func (m *machine) manage(t *testing.T, file, text, command string) {
	script := t.TempDir() + "/manager"
	check(t, os.WriteFile(script, fmt.Appendf(nil, `mount -t tmpfs run /run; umount -l /sys; mount -t sysfs sys /sys; mount -o remount,bind,ro /sys
		mkdir -p /run/dbus /run/systemd/netif "$(dirname %s)"; chown systemd-network /run/systemd/netif
		printf %q >%[1]s; chmod go-w %[1]s
		%[3]s`, file, text, command), 0o600))
	// With its first process the PID namespace ends, and all that was started in it.
	manager := m.background(t, "unshare --mount --pid --kill-child --mount-proc sh -e %s", script)
	t.Cleanup(func() { _ = manager.command.Process.Kill() }) // It may have ended.
}

func (m *machine) runNetworkd(t *testing.T, more string) {
	m.manage(t, "/run/systemd/network/ib.network",
		"[Match]\nName="+m.link+"\n[Network]\nDHCP=ipv4\nKeepConfiguration=static\n"+more, "exec /lib/systemd/systemd-networkd")
}

func (m *machine) runNetworkManager(t *testing.T) {
	const file = "/run/NetworkManager/system-connections/ib.nmconnection"
	m.manage(t, file, "[connection]\nid=ib\ntype=tun\ninterface-name="+m.link+"\n[tun]\nmode=2\nvnet-hdr=true\n[ipv4]\nmethod=auto\n[ipv6]\nmethod=ignore\n",
		"chmod 600 "+file+"; dbus-daemon --system --fork; NetworkManager --debug & "+
			"until nmcli connection up ib; do sleep 1; done; wait")
}

func (m *machine) runDhclient(t *testing.T) {
	m.background(t, "dhclient -d -cf /dev/null -lf %s/leases --no-pid %s", t.TempDir(), m.link)
}

func testDHCP(t *testing.T, linux *machine) {
	Shell(t, "systemd-sysusers; rm -f /etc/machine-id; systemd-machine-id-setup")
	nodes := map[int]*machine{} // by adapter
	for adapter := 1; adapter <= 3; adapter++ {
		m := numbered(adapter + 1)
		m.addNamespace(t)
		nodes[adapter] = m.addDaemon(t, m.link, fmt.Sprint("--ethernet --device iblab", adapter))
	}

	// They run at once, so each also sees the replies to the others.
	t.Run("Clients", func(t *testing.T) {
		server := linux.serveDHCP(t, reservation(1), reservation(2), reservation(3))
		nodes[1].runDhclient(t)
		nodes[2].runNetworkManager(t)
		nodes[3].runNetworkd(t, "[DHCPv4]\nClientIdentifier=mac\n")
		for adapter, node := range nodes {
			ip := node.awaitLease(t)
			if ip != reservedIP(adapter) {
				t.Fatalf("%s has the lease %s, and not the reserved one", node.link, ip)
			}
			// A client that misses the answer to a renewal keeps its lease for a while, but
			// does not ask again so soon.
			eventually(t, "two renewals of "+ip, func() bool { return strings.Count(server.output(), "DHCPACK(ib0) "+ip) >= 3 })
			linux.ping(t, ip)
		}
	})

	t.Run("ServerForLinux", func(t *testing.T) {
		ours := nodes[1]
		ours.ip(t, "address flush dev %s scope global\naddress add %s/24 dev %[1]s", ours.link, ours.v4)
		server := ours.serveDHCP(t)
		t.Cleanup(func() { linux.ip(t, "address flush dev ib0 dynamic") })
		linux.runNetworkd(t, "")
		ip := linux.awaitLease(t)
		eventually(t, "a renewal", func() bool { return strings.Count(server.output(), "DHCPACK("+ours.link+") "+ip) >= 2 })
	})
}
