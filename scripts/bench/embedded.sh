# shellcheck shell=bash disable=SC2154,SC2034 # the other files of bench.sh share these variables
# The parts that run on the embedded adapter.

readonly forwarders=("Bare forwarder, UD" "Bare forwarder, RC")

links_round() {
	measure "one $mtu" tcp
	local links=("${links[@]:1}") # without VXLAN, to save time
	measure "four $mtu" tcp 4
}

part_links() {
	local columns=()
	for mtu in "${mtus[@]}"; do
		links=()
		add_link "Kernel VXLAN" start_vxlan
		add_rivals
		add_both_modes
		each_round links_round
		columns+=("one $mtu=One stream, MTU $mtu" "four $mtu=Four streams, MTU $mtu")
	done
	table "TCP, Gbit/s" "${columns[@]}"
	heading Ratio Target Datagram Connected
	for mtu in "${mtus[@]}"; do
		for_both_modes "One stream ÷ wireguard-go, MTU $mtu" "≥ 2.2" "one $mtu" wireguard-go
		for_both_modes "Four streams ÷ wireguard-go, MTU $mtu" "≥ 2.2" "four $mtu" wireguard-go
		for_both_modes "One stream ÷ forwarder, MTU $mtu" "≥ 0.85" "one $mtu" "${forwarders[@]}"
		for_both_modes "Four streams ÷ forwarder, MTU $mtu" "≥ 0.85" "four $mtu" "${forwarders[@]}"
	done
}

# veth hands a UDP GSO packet over unsegmented, which no cable does.
part_software() {
	local n host
	add_rivals
	add_both_modes
	for n in "${number_of[@]}"; do
		for host in a b; do on $host ethtool --features "eth$n" tx-udp-segmentation off gro on; done
	done
	each_round measure one tcp
	table "Segmented in software" "one=One stream, Gbit/s"
}

latency_round() {
	measure flood back_to_back
	local links=("${links[@]::${#links[@]}-1}") # without the link that does not poll
	measure spaced round_trip
	measure udp small_udp
}

part_latency() {
	add_rivals
	add_both_modes
	add_link "ipoibd, datagram, \`adaptive_poll=0\`" start_ipoibd datagram --set adaptive_poll=0
	each_round latency_round
	table Link "flood=Back-to-back round trip, µs" "spaced=Round trip every 2 ms, µs" "udp=64-byte UDP, thousands a second"
	heading Ratio Target Datagram Connected
	for_both_modes "Back-to-back round trip ÷ forwarder" "≤ 0.5" flood "${forwarders[@]}"
	for_both_modes "Round trip every 2 ms ÷ forwarder" "≤ 1.2" spaced "${forwarders[@]}"
	for_both_modes "64-byte UDP ÷ wireguard-go" "≥ 2" udp wireguard-go
}

release_round() {
	measure sparse sparse_cost
	measure one tcp
}

part_release() {
	local release=6238325 mode
	local program=$bin/releases/$release/released/ipoibd
	[[ -x $program ]] || die "the part release needs commit $release: use a full clone"
	for mode in datagram connected; do
		add_link "ipoibd, $mode" start_ipoibd $mode
		add_link "$release, $mode" start_program "$program" $mode
	done
	each_round release_round
	heading "Ratio to release $release" Target Datagram Connected
	for_both_modes "Processor time at one ping every 10 ms" "≤ 1.3" sparse "$release, "{datagram,connected}
	for_both_modes "One TCP stream" "≥ 0.95" one "$release, "{datagram,connected}
}

switch_round() {
	local mode before slower
	for mode in datagram connected; do
		on a ipoibd mode "$interface" $mode >/dev/null
		record "at rest" $mode tcp
	done
	slower=$(tail -n 2 "$results" | cut -f 3 | jq -s min)
	record one slower say "$slower"
	keep_switching &
	before=$(status_of a .counters.mode_switches)
	record one switching tcp
	record switches count say $((($(status_of a .counters.mode_switches) - before) / seconds))
	kill $!
	wait $! || true

	on a ipoibd mode "$interface" connected >/dev/null
	ip netns exec a ping -q -i 0.002 "$target" >/dev/null &
	for mode in datagram connected; do record time $mode switch_time $mode; done
	kill $!
	wait $! || true
}

part_switch() {
	add_link ipoibd start_ipoibd connected
	each_round switch_round
	heading Figure Target Result
	target "One stream while switching ÷ the slower mode at rest" "≥ 0.9" one switching slower
	target "Switches a second meanwhile" "" switches count
	target "\`ipoibd mode datagram\` with a live peer, process start included, ms" "< 50" time datagram
	target "\`ipoibd mode connected\`, likewise" "< 50" time connected
}

# start_cluster HOSTS: makes c1 and up on one bridge, in mode auto.
start_cluster() {
	local n starts=()
	ip link add bridge mtu "$mtu" up type bridge mcast_snooping 0
	for ((n = 1; n <= $1; n++)); do
		ip netns add c$n
		ip link add port$n mtu "$mtu" master bridge up type veth peer name eth0 netns c$n mtu "$mtu"
		printf '%s\n' "address add 192.0.2.$n/24 dev eth0" "link set eth0 up" | ip -n c$n -batch -
		on c$n ipoibd up ib0 --underlay eth0 --address 10.0.0.$n/24 --mode auto --timeout 1m "${tunables[@]}" >/dev/null &
		starts+=($!)
	done
	for n in "${starts[@]}"; do wait "$n"; done
}

# connections_after_pings HOSTS
connections_after_pings() {
	local n interface=ib0
	for ((n = 2; n <= $1; n++)); do on c1 ping -c 1 -W 10 10.0.0.$n >/dev/null || die "10.0.0.$n does not answer"; done
	status_of c1 '.queue_pairs - 1'
}

part_auto() {
	local hosts=64
	add_link auto start_ipoibd auto
	add_link connected start_ipoibd connected
	each_round measure one tcp
	start_cluster $hosts
	record held auto connections_after_pings $hosts
	on c1 ipoibd mode connected >/dev/null
	record held connected connections_after_pings $hosts
	heading Figure Target Result
	target "One stream in mode \`auto\` ÷ in connected mode" "≥ 0.9" one auto connected
	target "Connections held after a ping to each of $((hosts - 1)) hosts" "≤ 0" held auto
	target "The same in connected mode" "" held connected
}

part_ethernet() {
	local mode
	for mode in datagram connected; do
		add_link "ipoibd, $mode" start_ipoibd $mode --ethernet
		add_link "TUN, $mode" start_ipoibd $mode
	done
	each_round measure one tcp
	heading Ratio Target Datagram Connected
	for_both_modes "One stream with \`--ethernet\` ÷ with the TUN" "≥ 0.95" one "TUN, "{datagram,connected}
}

knows_crowd() { status_of a '[.peers[].addresses[]] | length >= 1000'; }

# meet_crowd: gives b 1000 more addresses on the latest link, and has a resolve them.
meet_crowd() {
	local crowd=("10.$number."{1..4}.{1..250})
	printf "address add %s/16 dev $interface\n" "${crowd[@]}" | ip -n b -batch -
	# shellcheck disable=SC2016 # the inner shell expands it
	on a bash -c 'for ip; do echo >"/dev/udp/$ip/9"; done' - "${crowd[@]}"
	wait_until "1000 neighbours are known" knows_crowd
}

part_neighbours() {
	local mode
	for mode in datagram connected; do
		add_link "one, $mode" start_ipoibd $mode
		add_link "ipoibd, $mode" start_ipoibd $mode
		meet_crowd
	done
	each_round measure one tcp
	heading Ratio Target Datagram Connected
	for_both_modes "One stream with 1000 neighbours ÷ with one" "≥ 0.95" one "one, "{datagram,connected}
}

part_idle() {
	local pid before span=10
	add_link ipoibd start_ipoibd datagram
	pid=$(status_of a .pid)
	record resident start resident "$pid"
	tcp 4 >/dev/null
	on a ipoibd mode "$interface" connected >/dev/null
	tcp 4 >/dev/null
	before=$(run_time "$pid")
	sleep $span
	record share idle jq -n "($(run_time "$pid") - $before) / $span / 1e4"
	record resident used resident "$pid"
	heading "An idle daemon" Target Result
	target "Share of a core over $span s, %" "< 0.1" share idle
	target "Resident at its start, MiB" "< 40" resident start
	target "Resident after four streams in each mode, MiB" "< 40" resident used
}
