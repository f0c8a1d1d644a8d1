#!/bin/sh
# Becomes the parent of a live systemd, which has the guest's network and devices,
# and processes, mounts and control groups of its own. Only for a guest.
set -eu
[ -e /proc/iblab ] || exit 1

if [ $$ != 1 ]; then
	mount -t cgroup2 none /sys/fs/cgroup
	mkdir /sys/fs/cgroup/systemd
	echo $$ >/sys/fs/cgroup/systemd/cgroup.procs
	exec unshare --pid --kill-child --mount --cgroup "$0"
fi

mount -t proc proc /proc
umount /sys/fs/cgroup
# With /sys read-only, as in a container, network managers do not wait for udev.
mount -o remount,bind,ro /sys
mount -t cgroup2 none /sys/fs/cgroup

# Nothing that the host has enabled starts here, and only the journal by itself.
rm -rf /lib/systemd/system/timers.target.wants /etc/systemd/system /etc/systemd/network/* /etc/netplan/*
mkdir /etc/systemd/system
for wanted in /lib/systemd/system/sysinit.target.wants/* /lib/systemd/system/sockets.target.wants/*; do
	case ${wanted##*/} in
	systemd-journald* | dbus.socket) ;;
	*) rm "$wanted" ;;
	esac
done
: >/etc/fstab
echo 1b1ab000000000000000000000000001 >/etc/machine-id
mkdir -p /run/systemd/system-generators /run/systemd/journald.conf.d
for generator in /lib/systemd/system-generators/*; do
	ln -s /dev/null "/run/systemd/system-generators/${generator##*/}"
done
printf '[Journal]\nStorage=volatile\n' >/run/systemd/journald.conf.d/lab.conf
exec env -i container=lab /lib/systemd/systemd --unit=basic.target
