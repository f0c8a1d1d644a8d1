#!/usr/bin/env bash
# Compares the two modes over slow, long and reordering paths, and prints the table
# of docs/performance.md. It fails if connected mode falls short in any row.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

usage() {
	cat <<'END'
usage: scripts/bench-paths.sh [OPTION]...

Measures one TCP stream in both modes, in turn, on each of twelve paths. That takes
about four minutes. The last three options choose among the paths.

Options:
  --rounds N       rounds on each path (default 3)
  --seconds N      length of one measurement (default 3)
  --mtu N          the underlay's MTU (default 1500)
  --rate N         Mbit/s, or 0 for an unshaped path (default 100 and 0)
  --round-trip N   milliseconds (default 1, 10 and 40)
  --swap N         swap one frame in N with the next, or 0 for none (default 0 and 100)
END
}

target=0.75 # of connected to datagram mode
arguments=("$@") rounds=3 seconds=3 mtu=1500 rates=(100 0) round_trips=(1 10 40) swaps=(0 100)
while (($#)); do
	case $1 in
	--rounds | --seconds | --mtu) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a positive number" ;;&
	--rate | --round-trip | --swap) [[ ${2:-} =~ ^(0|[1-9][0-9]*)$ ]] || die "$1 needs a number" ;;&
	--rounds) rounds=$2 ;;
	--seconds) seconds=$2 ;;
	--mtu) mtu=$2 ;;
	--rate) rates=("$2") ;;
	--round-trip) round_trips=("$2") ;;
	--swap) swaps=("$2") ;;
	-h | --help) usage && exit ;;
	*) die "unknown argument '$1': see --help" ;;
	esac
	shift 2
done

if ! isolated; then
	need ip tc ss ping iperf3 jq
	build ./test/delayline
	isolate "$0" "${arguments[@]}"
fi

# start_path RATE ROUND-TRIP SWAP: the bottlenecks are at the ends of the delay line,
# away from the hosts, so that no socket feels them. Their buffers hold 20 ms.
#
#     a: eth0 --- br-a --- tap-a ~~ delayline ~~ tap-b --- br-b --- eth0 :b
start_path() {
	local host number=0
	ip netns add path
	ip netns exec path delayline tap-a tap-b "$(($2 * 500))us" "$3" &
	delay_line=$!
	wait_until "the delay line starts" ip -n path link show tap-b
	for host in a b; do
		ip netns add $host
		ip -n path -batch - <<-END
			link add br-$host mtu $mtu up type bridge mcast_snooping 0
			link set tap-$host mtu $mtu txqueuelen 20000 master br-$host up
			link add to-$host mtu $mtu master br-$host up type veth peer name eth0 mtu $mtu netns $host
		END
		(($1 == 0)) || on path tc qdisc add dev tap-$host root tbf rate "$1mbit" burst 32k latency 20ms
		ip -n $host address add "192.0.2.$((++number))/24" dev eth0
		ip -n $host link set eth0 up
		# One mode's stream must not start from what the other's has learnt.
		on $host tee /proc/sys/net/ipv4/tcp_no_metrics_save <<<1 >/dev/null
		on $host ipoibd up ib0 --underlay eth0 --address "10.0.0.$number/24" >/dev/null
	done
	ip netns exec b iperf3 --server >/dev/null 2>&1 &
	server=$!
}

stop_path() {
	local namespace
	for namespace in a b; do on $namespace ipoibd down >/dev/null; done
	kill $delay_line $server
	wait
	for namespace in a b path; do ip netns delete $namespace; done
}

# measure MODE: prints the mode and the Mbit/s received.
measure() {
	local host
	for host in a b; do on $host ipoibd mode "$1" >/dev/null; done
	wait_until "$1 mode answers" on a ping -c 1 -W 1 10.0.0.2
	wait_until "iperf3 is free" listening b 5201
	on a iperf3 --client 10.0.0.2 --time "$seconds" --interval 0 --congestion cubic --json |
		jq -ec --arg mode "$1" 'if .error then error(.error) else {$mode, rate: (.end.sum_received.bits_per_second / 1e6)} end'
}

# row RATE ROUND-TRIP SWAP: prints medians and spreads. A miss is in bold.
row() {
	jq -rs --argjson rate "$1" --arg trip "$2" --argjson swap "$3" --argjson target $target '
		def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
		def of($mode): map(select(.mode == $mode).rate);
		def cell: "\(median | round) (\(min | round)–\(max | round))";
		((of("connected") | median) / (of("datagram") | median) * 100 | floor / 100) as $ratio
		| [if $rate > 0 then "\($rate) Mbit/s" else "Unshaped" end, $trip, if $swap > 0 then "1 in \($swap)" else "None" end,
			(of("datagram"), of("connected") | cell), if $ratio < $target then "**\($ratio)**" else "\($ratio)" end]
		| "| \(join(" | ")) |"' "$scratch/rates"
}

say "| Path | Round trip, ms | Frames swapped | Datagram, Mbit/s | Connected, Mbit/s | Connected ÷ datagram |"
say "|---|--:|---|--:|--:|--:|"
for rate in "${rates[@]}"; do
	for round_trip in "${round_trips[@]}"; do
		for swap in "${swaps[@]}"; do
			start_path "$rate" "$round_trip" "$swap"
			for ((round = 0; round < rounds; round++)); do
				measure datagram
				measure connected
			done >"$scratch/rates"
			stop_path
			row "$rate" "$round_trip" "$swap" | tee -a "$scratch/table"
		done
	done
done
! grep -qF '**' "$scratch/table" || die "connected mode reached less than $target of datagram mode in the rows in bold"
