//go:build lab

package lab

import (
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
)

// These are parts of TestPackageUnderSystemd, and try the manual's recipes as they are.

func recipe(name, destination string) string {
	return fmt.Sprintf("install -D -m 600 %s/examples/managers/%s %s;", os.Getenv(treeVariable), name, destination)
}

// assigned lists the interface's addresses, and reports whether it exists. Polling with
// ip(8) would starve the manager that is being waited for.
func (n *systemdNode) assigned() (addresses string, exists bool) {
	link, err := net.InterfaceByName(n.link)
	if err != nil {
		return "", false
	}
	list, _ := link.Addrs()
	return fmt.Sprint(list), true
}

// awaitManaged waits until the manager has given the interface its addresses, and they work.
func (n *systemdNode) awaitManaged(t *testing.T) {
	t.Helper()
	n.awaitDaemon(t, 0)
	eventually(t, "the recipe's addresses", func() bool {
		has, _ := n.assigned()
		return strings.Contains(has, "10.0.0.2/24") && strings.Contains(has, "fd00::2/64")
	})
	awaitContact(t, n.machine, n.peer)
}

// outlastsSwitchAndCrash wants the manager to leave the MTU and the addresses alone.
func (n *systemdNode) outlastsSwitchAndCrash(t *testing.T) {
	t.Helper()
	n.awaitManaged(t)
	before := n.configuration(t)
	n.signal(t, syscall.SIGKILL)
	n.shell(t, "ipoibd mode ib0 connected")
	awaitContact(t, n.machine, n.peer)
	if now, status := n.configuration(t), n.status(t); now != before || status.MTU != 65520 {
		t.Errorf("the MTU is %d, and the interface has:\n%s\nwhere it had:\n%s", status.MTU, now, before)
	}
}

func (n *systemdNode) testNetworkd(t *testing.T) {
	const file = "/etc/systemd/network/ib0.network"
	n.shell(t, recipe("ib0.network", file)+"chmod 644 "+file+"; systemctl start systemd-networkd ipoibd@ib0")
	defer n.shell(t, "systemctl stop ipoibd@ib0; rm "+file)
	n.outlastsSwitchAndCrash(t)
}

// testNetplan runs the program behind `netplan generate`, which spares the guest Python.
func (n *systemdNode) testNetplan(t *testing.T) {
	n.shell(t, recipe("ib0.yaml", "/etc/netplan/60-ib0.yaml")+"/lib/netplan/generate; systemctl restart systemd-networkd; systemctl start ipoibd@ib0")
	defer n.shell(t, "systemctl stop ipoibd@ib0 'systemd-networkd.*'; rm /etc/netplan/60-ib0.yaml")
	n.outlastsSwitchAndCrash(t)
}

func (n *systemdNode) testNetworkManager(t *testing.T) {
	// The daemon makes the device.
	n.shell(t, recipe("ib0.nmconnection", "/etc/NetworkManager/system-connections/ib0.nmconnection")+
		recipe("ib0.conf", "/etc/NetworkManager/conf.d/ib0.conf")+"systemctl start ipoibd@ib0; systemctl start NetworkManager")
	defer n.shell(t, "systemctl stop ipoibd@ib0 NetworkManager; ip link delete ib0 || true")
	n.awaitManaged(t)

	// NetworkManager makes it, as at boot.
	n.shell(t, "systemctl stop ipoibd@ib0; systemctl restart NetworkManager")
	eventually(t, "NetworkManager to make ib0", func() bool {
		_, exists := n.assigned()
		return exists
	})
	n.shell(t, "systemctl start ipoibd@ib0")
	n.outlastsSwitchAndCrash(t)
	wantPhrases(t, n.shell(t, "nmcli -t -f DEVICE,STATE,CONNECTION device"), "ib0:connected:ib0")
}
