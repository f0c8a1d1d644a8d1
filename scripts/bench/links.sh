# shellcheck shell=bash disable=SC2154 # bench.sh sets the options
# The links that bench.sh races. Link number N joins hosts a and b over a veth pair of
# its own, with the MTU $mtu:
#
#     a: 10.N.0.1 over ethN 198.18.N.1 ------ 198.18.N.2 ethN under 10.N.0.2 :b

links=() number=0
declare -A number_of host_number=([a]=1 [b]=2) other=([a]=b [b]=a)

# add_link NAME STARTER [ARGUMENT]...: calls the starter for each end, with $host,
# $near and $far (the underlay's addresses) and $address set.
add_link() {
	local host near far address
	links+=("$1")
	number_of[$1]=$((++number))
	ip link add eth$number netns a mtu "$mtu" type veth peer name eth$number netns b mtu "$mtu"
	for host in a b; do
		ip -n $host address add "198.18.$number.${host_number[$host]}/24" dev eth$number
		ip -n $host link set eth$number up
	done
	for host in a b; do
		near=198.18.$number.${host_number[$host]} far=198.18.$number.${host_number[${other[$host]}]}
		address=10.$number.0.${host_number[$host]}/16
		"${@:2}"
	done
	use "$1"
	wait_until "$1 answers" on a ping -c 1 -W 1 "$target"
}

# use LINK: makes it the one to measure.
# shellcheck disable=SC2034 # for measure.sh
use() { target=10.${number_of[$1]}.0.2 interface=ib${number_of[$1]}; }

# configure DEVICE OPTION...: gives it its address, and sets it up.
configure() {
	ip -n "$host" address add "$address" dev "$1"
	ip -n "$host" link set "$@" up
}

# as_daemon COMMAND...: runs it in a session of its own, like ipoibd, because the
# scheduler may share the cores out by session.
as_daemon() { setsid ip netns exec "$host" "$@"; }

start_vxlan() {
	ip -n "$host" link add vxlan$number type vxlan id $number remote "$far" dstport 4789 dev eth$number
	configure vxlan$number mtu $((mtu - 50))
}

declare -A wireguard_key=()

start_wireguard() {
	local device=wg$number$host port=$((51820 + number))
	((${#wireguard_key[@]})) || wireguard_key=([a]=$(wg genkey) [b]=$(wg genkey))
	as_daemon wireguard --foreground "$device" >/dev/null 2>&1 &
	wait_until "wireguard-go starts" on "$host" wg show "$device"
	on "$host" wg set "$device" listen-port $port private-key <(say "${wireguard_key[$host]}") \
		peer "$(wg pubkey <<<"${wireguard_key[${other[$host]}]}")" endpoint "$far:$port" allowed-ips "10.$number.0.0/16"
	configure "$device" mtu $((mtu - 80))
}

# start_forwarder ud|rc
start_forwarder() {
	local device=forward$number path_mtu=4096 roce_headers=52 ip_mtu
	while ((path_mtu + roce_headers > mtu)); do ((path_mtu /= 2)); done
	as_daemon forwarder -tun $device -shape "$1" -path-mtu $path_mtu -local "$near:4792" -remote "$far:4792" >&2 &
	wait_until "the forwarder starts" ip -n "$host" link show $device
	if [[ $1 == rc ]]; then
		configure $device mtu 65520
	else
		# One TCP super-packet then fills exactly one UDP GSO send.
		ip_mtu=$((path_mtu >= 2048 ? 2044 : path_mtu - 4))
		configure $device mtu $ip_mtu gso_max_segs $((65507 / (ip_mtu + 28)))
	fi
}

# start_program PROGRAM MODE [OPTION]...: a build of ipoibd.
start_program() {
	on "$host" "$1" up ib$number --underlay eth$number --address "$address" --mode "${@:2}" >/dev/null
}

# start_ipoibd MODE [OPTION]...
start_ipoibd() { start_program ipoibd "$@" "${tunables[@]}"; }

add_both_modes() {
	add_link "ipoibd, datagram" start_ipoibd datagram
	add_link "ipoibd, connected" start_ipoibd connected
}

# add_rivals: the other links in user space.
add_rivals() {
	add_link wireguard-go start_wireguard
	add_link "Bare forwarder, UD" start_forwarder ud
	add_link "Bare forwarder, RC" start_forwarder rc
}
