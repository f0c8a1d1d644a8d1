package ibverbs

import (
	"bytes"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/wire"
)

// hasKernelIPoIB reports whether the kernel has an IPoIB interface on a port.
// If it cannot tell it says yes, which at worst leaves a membership behind at exit.
func hasKernelIPoIB(device string, port wire.GUID) bool {
	if len(kernelInterfaces(port)) > 0 {
		return true
	}
	if !sysfs.sub("module", "ib_ipoib").exists() {
		return false
	}
	// sysfs hides other namespaces' interfaces, but each has a protection
	// domain. The kernel always has one of its own too, for management
	// datagrams, so an empty answer means that we may not see them.
	owners := kernelDomainOwners(device)
	return len(owners) == 0 || owners["ib_ipoib"]
}

// kernelDomainOwners names the modules that hold a protection domain on a
// device, as `rdma resource show pd` does.
func kernelDomainOwners(device string) map[string]bool {
	link, err := netlink.RdmaLinkByName(device)
	if err != nil {
		return nil
	}
	request := nl.NewNetlinkRequest(netlinkDevices<<netlinkClientShift|commandGetDomains, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(attrDeviceIndex, nl.Uint32Attr(link.Attrs.Index)))
	messages, err := request.Execute(unix.NETLINK_RDMA, 0)
	if err != nil {
		return nil
	}
	owners := map[string]bool{}
	for _, name := range nested(nested(nested(messages, attrDomains), attrDomain), attrKernelName) {
		owners[string(bytes.TrimRight(name, "\x00"))] = true
	}
	return owners
}

// nested returns the values of one type in lists of netlink attributes.
func nested(lists [][]byte, kind uint16) [][]byte {
	var values [][]byte
	for _, list := range lists {
		attrs, _ := nl.ParseRouteAttr(list)
		for _, attr := range attrs {
			if attr.Attr.Type&^unix.NLA_F_NESTED == kind {
				values = append(values, attr.Value)
			}
		}
	}
	return values
}
