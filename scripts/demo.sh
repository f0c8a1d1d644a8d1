#!/usr/bin/env bash
# Starts two hosts in network namespaces, shows one TCP connection before and after a
# switch, and switches modes under a numbered stream. It needs no RDMA hardware, and
# leaves nothing behind but the programs in build/.
#
#     a                                    b
#     ib0  10.0.0.1                        ib0  10.0.0.2
#     eth0 192.0.2.1 -------- veth ------- eth0 192.0.2.2

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

(($# == 0)) || die "this takes no arguments"

if ! isolated; then
	need ip ss ping iperf3 jq
	say "Building ipoibd"
	build
	isolate "$0"
fi

readonly far=10.0.0.2 iperf_port=5201 stream_port=9000 seconds=4 switches=20

heading() { printf '\n== %s\n' "$*"; }

# show HOST COMMAND...: runs it there, as if typed.
show() {
	say "$1# ${*:2}"
	on "$@"
}

# counters: the bytes and the messages that a has sent.
counters() { on a ipoibd status --json | jq -r '.counters | "\(.tx_bytes) \(.tx_ud_packets + .tx_rc_packets)"'; }

# follow: reads some of iperf3's reports, and prints each with the size of a's messages.
follow() {
	local second=0 line rate bytes messages bytes_before messages_before
	read -r bytes_before messages_before < <(counters)
	while ((second < seconds)); do
		read -r line || die "iperf3 has ended early"
		[[ $line =~ ([0-9.]+)\ Gbits/sec ]] || continue
		rate=${BASH_REMATCH[1]} second=$((second + 1))
		read -r bytes messages < <(counters)
		printf '  %5s Gbit/s in messages of %5d bytes\n' "$rate" $(((bytes - bytes_before) / (messages - messages_before + 1)))
		bytes_before=$bytes messages_before=$messages
	done
}

heading "Two hosts, on the embedded adapter over 9000-byte Ethernet"
two_hosts 9000
show a ipoibd up ib0 --underlay eth0 --address 10.0.0.1/24
show b ipoibd up ib0 --underlay eth0 --address $far/24
show a ping -c 1 $far | sed -n '1p; /bytes from/p'

heading "One TCP connection from a to b, second by second, through a switch"
on b iperf3 --server --one-off --port $iperf_port >/dev/null &
wait_until "iperf3 listens" listening b $iperf_port
on a iperf3 --client $far --port $iperf_port --time $((2 * seconds)) --format g --forceflush | {
	follow
	show a ipoibd mode connected
	show b ipoibd mode connected
	follow
	cat >/dev/null
}
wait $!

heading "$switches switches on a, under a numbered UDP stream of 2000 packets a second"
on b stream receive $far:$stream_port >"$scratch/report" 2>"$scratch/errors" &
receiver=$!
wait_until "the receiver listens" listening b $stream_port
ip netns exec a stream send -size 1200 -rate 2000 $far:$stream_port &
sender=$!
for ((round = 0; round < switches / 2; round++)); do
	for mode in datagram connected; do
		sleep 0.1 # Let each transport carry its share.
		on a ipoibd mode $mode >/dev/null
	done
done
kill $sender
wait $sender
verdict=0
wait $receiver || verdict=$?
say "Measured at b: $(<"$scratch/report")"
((verdict == 0)) || die "$(tail -n 1 "$scratch/errors")"

heading "Cleaning up"
show a ipoibd down
show b ipoibd down
