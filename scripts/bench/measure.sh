# shellcheck shell=bash disable=SC2154 # bench.sh sets the options, and links.sh the target
# Measurements of the link in use. Each prints one number.

# record FIGURE ROW COMMAND...: keeps what the command prints.
record() {
	local value
	value=$("${@:3}")
	printf '%s\t%s\t%s\n' "$1" "$2" "$value" >>"$results"
}

# measure FIGURE COMMAND...: records it for each of $links. Every other round goes
# backwards, so that a drift of the machine's speed favours none.
measure() {
	local n link
	for ((n = 0; n < ${#links[@]}; n++)); do
		link=${links[round % 2 ? -1 - n : n]}
		use "$link"
		record "$1" "$link" "${@:2}"
	done
}

each_round() {
	local round
	for ((round = 0; round < rounds; round++)); do "$@"; done
}

start_iperf() {
	ip netns exec b iperf3 --server >/dev/null 2>&1 &
}

iperf() {
	wait_until "iperf3 is free" listening b 5201
	on a iperf3 --client "$target" --time "$seconds" --interval 0 --json "${@:2}" |
		jq -e "if .error then error(.error) else .end.sum_received | $1 end"
}

# tcp [STREAMS]: in Gbit/s.
tcp() { iperf '.bits_per_second / 1e9' --congestion cubic --parallel "${1:-1}"; }

# small_udp: thousands delivered in a second.
small_udp() { iperf '.bytes / 64 / .seconds / 1000' --udp --bitrate 0 --length 64; }

# round_trip: the median for a ping every 2 ms, in microseconds.
round_trip() {
	on a ping -n -i 0.002 -c $((seconds * 250)) "$target" | sed -n 's/.*time=\([0-9.]*\) ms/\1/p' |
		jq -s 'sort | .[length / 2 | floor] * 1000'
}

# back_to_back: the mean round trip of pings that follow each other's answers, in microseconds.
back_to_back() { on a ping -n -q -f -c $((seconds * 4000)) "$target" | awk -F / '/^rtt/ { print $5 * 1000 }'; }

# status_of HOST FILTER: picks from the daemon's status with jq.
status_of() { on "$1" ipoibd status "$interface" --json | jq -e "$2"; }

# run_time PID...: the processor time of those processes so far, in microseconds.
run_time() {
	local pid
	for pid; do cat /proc/"$pid"/task/*/schedstat; done | awk '{ sum += $1 } END { printf "%.0f", sum / 1000 }'
}

# sparse_cost: both daemons' processor time for a ping every 10 ms, in microseconds each.
sparse_cost() {
	local daemons before pings=$((seconds * 75))
	daemons=("$(status_of a .pid)" "$(status_of b .pid)")
	before=$(run_time "${daemons[@]}")
	on a ping -n -q -i 0.01 -c $pings "$target" >/dev/null
	jq -n "($(run_time "${daemons[@]}") - $before) / $pings"
}

# resident PID: in MiB.
resident() { awk '/^VmRSS/ { print $2 / 1024 }' "/proc/$1/status"; }

# switch_time MODE: in milliseconds.
switch_time() {
	local start=${EPOCHREALTIME/[.,]/}
	on a ipoibd mode "$interface" "$1" >/dev/null
	jq -n "$((${EPOCHREALTIME/[.,]/} - start)) / 1000"
}

keep_switching() {
	local next=${EPOCHREALTIME/[.,]/} mode left
	while true; do
		for mode in datagram connected; do
			on a ipoibd mode "$interface" $mode >/dev/null
			((next += 100000, left = next - ${EPOCHREALTIME/[.,]/}, left <= 0)) || sleep "${left}e-6"
		done
	done
}
