#!/usr/bin/env bash
# Races ipoibd against other links between two network namespaces. Every link is
# up all the time, and each round measures each in turn, so that a noisy machine
# is unfair to none. docs/performance.md explains the figures.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

usage() {
	cat <<'END'
usage: scripts/bench.sh [OPTION]... [PART]...

Parts (default: all):
  links       TCP, round trip and small UDP, against veth, VXLAN and wireguard-go
  software    TCP with UDP segmentation done in software
  switch      the time of a switch, and TCP while switching ten times a second
  neighbours  TCP with 1000 neighbours known
  idle        processor time and memory of an idle daemon
  lab         against Linux's IPoIB on emulated adapters; address resolution

Options:
  --rounds N        rounds of each measurement (default 5)
  --seconds N       length of one measurement (default 1)
  --mtu N           one underlay MTU instead of 9000 and 1500
  --set KEY=VALUE   a tunable for both daemons
  --extra FILE      a script to source, whose function extra_links brings up
                    further links and names each with: add_link NAME ADDRESS
END
}

arguments=("$@") parts=() tunables=() mtus=(9000 1500) rounds=5 seconds=1 extra=
while (($#)); do
	case $1 in
	--rounds | --seconds | --mtu) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a positive number" ;;&
	--set | --extra) (($# > 1)) || die "$1 needs a value" ;;&
	--rounds) rounds=$2 && shift ;;
	--seconds) seconds=$2 && shift ;;
	--mtu) mtus=("$2") && shift ;;
	--set) tunables+=(--set "$2") && shift ;;
	--extra) extra=$2 && shift ;;
	links | software | switch | neighbours | idle | lab) parts+=("$1") ;;
	-h | --help) usage && exit ;;
	*) die "unknown argument '$1': see --help" ;;
	esac
	shift
done
((${#parts[@]})) || parts=(links software switch neighbours idle lab)
wanted() { [[ " ${parts[*]} " == *" $1 "* ]]; }

if ! isolated; then
	package_of[wg]=wireguard-tools
	need ip ss ping iperf3 ethtool jq wg
	say "Building ipoibd and wireguard-go"
	# shellcheck disable=SC2119 # it has no further programs to build
	build
	GOBIN=$bin go install "$(go list -C "$root" -m -f '{{.Path}}@{{.Version}}' golang.zx2c4.com/wireguard)"
	[[ ${parts[*]} == lab ]] || (isolate "$0" "${arguments[@]}")
	! wanted lab || go test -C "$root" -tags lab ./test/lab -count 1 -timeout 1h -v -run '^$' -bench Speed -benchtime 1x | sed -n 's/^ *[a-z_]*\.go:[0-9]*: //p; /FAIL/p'
	exit
fi

# The links

links=()
declare -A address_of
add_link() { links+=("$1") && address_of[$1]=$2; }

# tunnel HOST DEVICE SUBNET MTU: addresses a device as 10.SUBNET.0.1 or .2.
tunnel() {
	ip -n "$1" address add "10.$3.0.${number_of[$1]}/24" dev "$2"
	ip -n "$1" link set "$2" mtu "$4" up
}
declare -A number_of=([a]=1 [b]=2) other=([a]=b [b]=a)

start_links() {
	local host remote
	local -A key=([a]=$(wg genkey) [b]=$(wg genkey))
	links=()
	two_hosts "$mtu"
	for host in a b; do
		remote=192.0.2.${number_of[${other[$host]}]}
		ip -n $host link add vxlan type vxlan id 1 remote "$remote" dstport 4789 dev eth0
		tunnel $host vxlan 1 $((mtu - 50))

		ip netns exec $host wireguard --foreground wg-$host >/dev/null 2>&1 &
		wait_until "wireguard-go starts" on $host wg show wg-$host
		on $host wg set wg-$host listen-port 51820 private-key <(say "${key[$host]}") \
			peer "$(wg pubkey <<<"${key[${other[$host]}]}")" endpoint "$remote:51820" allowed-ips 10.2.0.0/24
		tunnel $host wg-$host 2 $((mtu - 80))

		on $host ipoibd up ib0 --underlay eth0 --address "10.0.0.${number_of[$host]}/16" "${tunables[@]}" >/dev/null
	done
	add_link veth 192.0.2.2
	add_link VXLAN 10.1.0.2
	add_link wireguard-go 10.2.0.2
	add_link datagram 10.0.0.2
	add_link connected 10.0.0.2
	if [[ -n $extra ]]; then
		# shellcheck source=/dev/null
		. "$extra" && extra_links
	fi
	ip netns exec b iperf3 --server >/dev/null 2>&1 &
	wait_until "iperf3 listens" listening b 5201
}

stop_links() {
	local host
	for host in a b; do on $host ipoibd down >/dev/null; done
	jobs -p | xargs kill
	wait
	for host in a b; do ip netns delete $host; done
}

# use LINK: makes it the one to measure.
use() {
	target=${address_of[$1]}
	if [[ $1 == datagram || $1 == connected ]]; then
		on a ipoibd mode "$1" >/dev/null
		on b ipoibd mode "$1" >/dev/null
	fi
	wait_until "$1 answers" on a ping -c 1 -W 1 "$target"
}

# One measurement each

iperf() {
	wait_until "iperf3 is free" listening b 5201
	on a iperf3 --client "$target" --time "$seconds" --interval 0 --json "${@:2}" |
		jq -e "if .error then error(.error) else .end.sum_received | $1 end"
}

tcp() { iperf '.bits_per_second / 1e9' --congestion cubic --parallel "${1:-1}"; }

small_udp() { iperf '.bytes / 64 / .seconds / 1000' --udp --bitrate 0 --length 64; }

round_trip() {
	on a ping -n -i 0.002 -w "$seconds" "$target" | sed -n 's/.*time=\([0-9.]*\) ms/\1/p' |
		jq -s 'sort | .[length / 2 | floor] * 1000'
}

# record FIGURE ROW COMMAND...: keeps what the command prints.
record() {
	local value
	value=$("${@:3}")
	printf '%s\t%s\t%s\n' "$1" "$2" "$value" >>"$scratch/results"
}

# report BASELINE: prints each row's median and spread, and its ratio to the
# baseline's median, with a bar.
report() {
	jq -Rrn --arg baseline "$1" '
		def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
		def short: if . >= 100 then round elif . >= 10 then (. * 10 | round) / 10 else (. * 100 | round) / 100 end | tostring;
		def column($width): . + " " * ([$width - length, 1] | max);
		reduce (inputs | split("\t")) as [$figure, $row, $value] ({}; .[$figure][$row] += [$value | tonumber])
		| to_entries[] | .value as $rows | ([$rows[] | median] | max) as $top
		| "\n\(.key)", ($rows | to_entries[] | (.value | median) as $median
			| "  " + (.key | column(22)) + ($median | short | column(7))
			+ ("(\(.value | min | short) to \(.value | max | short))" | column(18))
			+ (if $rows[$baseline] then "\($median / ($rows[$baseline] | median) | short) x" else "" end | column(9))
			+ "#" * ($median / $top * 30 | ceil))' "$scratch/results"
	rm "$scratch/results"
}

heading() { printf '\n== %s, underlay MTU %s: median (spread) of %s rounds, %s\n' "$1" "$mtu" "$rounds" "$2"; }

each_round() {
	local round
	for ((round = 0; round < rounds; round++)); do "$@"; done
}

# The parts

links_round() {
	for link in "${links[@]}"; do use "$link" && record "One TCP stream, Gbit/s" "$link" tcp; done
	for link in "${links[@]}"; do use "$link" && record "Four TCP streams, Gbit/s" "$link" tcp 4; done
	for link in "${links[@]}"; do use "$link" && record "Median round trip, microseconds" "$link" round_trip; done
	for link in "${links[@]}"; do use "$link" && record "64-byte UDP delivered, thousands a second" "$link" small_udp; done
}

part_links() {
	heading "Links" "ratio to wireguard-go"
	each_round links_round
	report wireguard-go
}

software_round() {
	for link in "${links[@]:2}"; do use "$link" && record "One TCP stream, Gbit/s" "$link" tcp; done
}

# veth hands a UDP GSO packet over unsegmented, which no cable does.
part_software() {
	heading "UDP segmentation in software" "ratio to wireguard-go"
	for host in a b; do on $host ethtool --features eth0 tx-udp-segmentation off gro on; done
	each_round software_round
	for host in a b; do on $host ethtool --features eth0 tx-udp-segmentation on gro off; done
	report wireguard-go
}

switch_time() {
	local start=${EPOCHREALTIME/[.,]/}
	on a ipoibd mode "$1" >/dev/null
	jq -n "$((${EPOCHREALTIME/[.,]/} - start)) / 1000"
}

keep_switching() {
	local next=${EPOCHREALTIME/[.,]/} mode left
	while true; do
		for mode in datagram connected; do
			on a ipoibd mode $mode >/dev/null
			((next += 100000, left = next - ${EPOCHREALTIME/[.,]/}, left <= 0)) || sleep "${left}e-6"
		done
	done
}

status_field() { on a ipoibd status --json | jq ".$1"; }

switch_round() {
	local link switcher before
	for link in datagram connected; do use $link && record "One TCP stream, Gbit/s" $link tcp; done
	keep_switching &
	switcher=$!
	before=$(status_field counters.mode_switches)
	record "One TCP stream, Gbit/s" switching tcp
	record "Switches during that stream" switching say $(($(status_field counters.mode_switches) - before))
	kill $switcher
	wait $switcher || true

	use connected
	ip netns exec a ping -q -i 0.002 "$target" >/dev/null &
	for link in datagram connected; do record "The mode command with a live peer, milliseconds" "to $link" switch_time $link; done
	kill $!
	wait $! || true
}

part_switch() {
	heading "Switching" "ratio to datagram mode at rest"
	each_round switch_round
	report datagram
}

neighbours_round() {
	local mode
	for mode in datagram connected; do
		use $mode
		on a ipoibd flush >/dev/null
		record "One TCP stream in $mode mode, Gbit/s" "one neighbour" tcp
		# shellcheck disable=SC2016 # the inner shell expands it
		on a bash -c 'for ip; do echo >"/dev/udp/$ip/9"; done' - "${crowd[@]}"
		wait_until "1000 neighbours are known" knows_crowd
		record "One TCP stream in $mode mode, Gbit/s" "1000 neighbours" tcp
	done
}

knows_crowd() { on a ipoibd status --json | jq -e '[.peers[].addresses[]] | length >= 1000'; }

part_neighbours() {
	crowd=(10.0.{1..4}.{1..250})
	heading "Neighbours" "ratio to one"
	printf 'address add %s/16 dev ib0\n' "${crowd[@]}" | ip -n b -batch -
	each_round neighbours_round
	printf 'address delete %s/16 dev ib0\n' "${crowd[@]}" | ip -n b -batch -
	report "one neighbour"
}

run_nanoseconds() { cat /proc/"$1"/task/*/schedstat | awk '{ sum += $1 } END { printf "%.0f", sum }'; }

resident() { awk '/^VmRSS/ { printf "%.1f", $2 / 1024 }' "/proc/$1/status"; }

# This comes last, so that the memory is that of a daemon which has worked.
part_idle() {
	local pid before span=20
	use connected
	pid=$(status_field pid)
	before=$(run_nanoseconds "$pid")
	sleep $span
	printf '\n== Idle for %s s, underlay MTU %s: %s %% of a core, %s MiB resident (%s at its start)\n' $span "$mtu" \
		"$(jq -n "($(run_nanoseconds "$pid") - $before) / $span / 1e3 | round / 1e4")" \
		"$(resident "$pid")" "$resident_at_start"
}

say "$(nproc) cores of $(sed -n 's/^model name.*: //p' /proc/cpuinfo | head -n 1), Linux $(uname -r)"
for mtu in "${mtus[@]}"; do
	start_links
	resident_at_start=$(resident "$(status_field pid)")
	for part in links software switch neighbours idle; do
		if wanted $part; then "part_$part"; fi
	done
	stop_links
done
