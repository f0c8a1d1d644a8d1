# shellcheck shell=bash
# Shared by the scripts in this folder. One that starts daemons has this shape:
#
#     . "$(dirname "$0")/lib.sh"
#     if ! isolated; then       # as the user, with the network at hand
#         need ip ping
#         build
#         isolate "$0" "$@"     # runs the script again, and exits as it does
#     fi
#     two_hosts 9000            # as root, in a world that ends with the script

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/build
# Debian keeps ip, nft and ethtool off an ordinary user's PATH.
export PATH=$bin:$PATH:/usr/sbin:/sbin

say() { printf '%s\n' "$*"; }

die() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
	exit 1
}

[[ $(uname -s) == Linux ]] || die "this needs Linux"

# Installing

# Debian's package for each requirement that is not named after its own.
declare -A package_of=(
	[ip]=iproute2 [ss]=iproute2 [tc]=iproute2 [ping]=iputils-ping [nft]=nftables
	[arping]=iputils-arping [unshare]=util-linux [setpriv]=util-linux [cc]="gcc libc6-dev"
	[scapy]=python3-scapy [rdma-headers]="libibverbs-dev librdmacm-dev"
)

# have REQUIREMENT: whether a program, or one of the things named here, is present.
have() {
	case $1 in
	cc) echo '#include <stdlib.h>' | "${CC:-cc}" -E - ;;
	rdma-headers) printf '#include <%s>\n' infiniband/verbs.h rdma/rdma_cma.h | "${CC:-cc}" -E - ;;
	scapy) /usr/bin/python3 -c 'import scapy' || python3 -c 'import scapy' ;;
	*) command -v "$1" ;;
	esac >/dev/null 2>&1
}

# need REQUIREMENT...: installs those that are missing, or failing that names them.
need() {
	local requirement missing=() packages=() names
	for requirement; do
		if ! have "$requirement"; then
			missing+=("$requirement")
			read -ra names <<<"${package_of[$requirement]:-$requirement}"
			packages+=("${names[@]}")
		fi
	done
	((${#missing[@]})) || return 0
	mapfile -t missing < <(printf '%s\n' "${missing[@]}" | sort -u)
	mapfile -t packages < <(printf '%s\n' "${packages[@]}" | sort -u)
	have apt-get || die "missing: ${missing[*]}; install them (Debian's packages are ${packages[*]})"
	can_be_root || die "missing: ${missing[*]}; as root, run: apt-get install ${packages[*]}"
	say "Installing ${packages[*]}"
	# One broken source of packages need not stop the others from serving.
	as_root apt-get update -qq || true
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null ||
		die "cannot install ${packages[*]}: see apt's message above"
}

need_go() {
	have go || die "missing: go; install it from https://go.dev/dl/"
}

# build [PACKAGE]...: puts ipoibd, stream and any further programs on the PATH.
# shellcheck disable=SC2120 # Most scripts need no further programs.
build() {
	need_go
	(cd "$root" && CGO_ENABLED=0 go build -o "$bin/" ./cmd/ipoibd ./test/stream/cmd/stream "$@")
}

# Privileges

can_be_root() {
	((EUID == 0)) || { have sudo && { sudo -n true 2>/dev/null || sudo -v; }; }
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# When the first process of a PID namespace ends, the kernel ends the others, and
# the mounts and links go with them. So there is nothing to clean up, ever.
private=(setpriv --pdeathsig KILL unshare --net --mount --pid --fork --kill-child --mount-proc)

# suffices [PREFIX]...: whether a command run behind the prefix may do all that we
# do. Only trying tells: Ubuntu grants user namespaces but no rights in them, and
# some systems keep /dev/net/tun to root.
suffices() {
	"$@" "${private[@]}" sh -ec '
		mount -t tmpfs tmpfs /run
		ip netns add probe
		ip link add near type veth peer name far
		ip tuntap add probe mode tun' >/dev/null 2>&1
}

# try_privileges [PREFIX]...: keeps the prefix, if it suffices.
try_privileges() {
	privileged=("$@")
	suffices "$@"
}

# find_privileges: sets the array `privileged` to the prefix that makes a command
# root. That is nothing, or else a user namespace, or else sudo.
find_privileges() {
	local sudo=(sudo env "PATH=$PATH" "CI=${CI:-}") buffer wanted=$((4 << 20))
	need ip unshare setpriv mount
	[[ -c /dev/net/tun ]] ||
		die "there is no /dev/net/tun: run 'modprobe tun', or start the container with --device /dev/net/tun"
	try_privileges && return

	# Only the machine's own root can give a socket more buffer than this.
	buffer=$(cat /proc/sys/net/core/rmem_max 2>/dev/null || echo $wanted)
	((buffer < wanted)) && sudo -n true 2>/dev/null && try_privileges "${sudo[@]}" && return
	if try_privileges unshare --map-root-user --net --mount; then
		((buffer >= wanted)) ||
			say "Note: net.core.rmem_max is only $buffer, so datagram mode may drop packets under load. With $wanted it has room."
		return
	fi
	if ((EUID != 0)) && have sudo; then
		say "A user namespace is not enough on this machine, so this uses sudo."
		can_be_root && try_privileges "${sudo[@]}" && return
	fi
	die "cannot make network namespaces with veth and TUN devices: run as root, and in a container add --privileged"
}

isolated() { [[ ${IPOIBD_ISOLATED:-} == script ]]; }

# isolate SCRIPT [ARGUMENT]...: runs it as root in namespaces of its own, and exits.
# sudo drops the environment, so pass options as arguments.
isolate() {
	find_privileges
	"${privileged[@]}" "${private[@]}" env IPOIBD_ISOLATED=script bash "$@"
	exit
}

if isolated; then
	# The first process of a PID namespace gets only the signals that it handles.
	trap 'exit 130' INT
	trap 'exit 143' TERM
	# Keep names of namespaces, logs and tunables apart from the machine's.
	for folder in /run /var/log /etc/ipoibd; do
		[[ ! -d $folder ]] || mount -t tmpfs tmpfs "$folder"
	done
	ip link set lo up
	# A folder for the script's own files.
	scratch=/run/scratch
	mkdir "$scratch"
fi

# Hosts

# on HOST COMMAND...: runs a command there. To signal one that runs in the
# background, start it with `ip netns exec` itself, so that $! is its own.
on() { ip netns exec "$@"; }

# two_hosts [MTU]: makes the underlay, of 9000 bytes unless told.
#
#     a: eth0 192.0.2.1 ------ veth ------ 192.0.2.2 eth0 :b
two_hosts() {
	local mtu=${1:-9000} host number=0
	isolated || die "two_hosts must run under isolate"
	ip netns add a
	ip netns add b
	ip link add eth0 netns a mtu "$mtu" type veth peer name eth0 netns b mtu "$mtu"
	for host in a b; do
		ip -n $host address add "192.0.2.$((++number))/24" dev eth0
		ip -n $host link set lo up
		ip -n $host link set eth0 up
	done
}

# wait_until WHAT COMMAND...: repeats the command until it succeeds, for up to 10 s.
wait_until() {
	local what=$1 deadline=$((SECONDS + 10))
	shift
	until "$@" >/dev/null 2>&1; do
		((SECONDS < deadline)) || die "gave up waiting until $what"
		sleep 0.02
	done
}

# listening HOST PORT: whether a TCP or UDP socket there waits on the port.
listening() { [[ -n $(on "$1" ss -Hlntu "sport = :$2") ]]; }
