#!/usr/bin/env bash
# Starts two hosts in network namespaces, shows the throughput of each mode, and
# switches modes under a numbered stream. It needs no RDMA hardware, and leaves
# nothing behind but the programs in build/.
#
#     a                                    b
#     ib0  10.0.0.1                        ib0  10.0.0.2
#     eth0 192.0.2.1 -------- veth ------- eth0 192.0.2.2

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

(($# == 0)) || die "this takes no arguments"

if ! isolated; then
	need ip ss ping iperf3
	say "Building ipoibd"
	build
	isolate "$0"
fi

readonly far=10.0.0.2 iperf_port=5201 stream_port=9000 seconds=3 switches=20

heading() { printf '\n== %s\n' "$*"; }

# show HOST COMMAND...: runs it there, as if typed.
show() {
	say "$1# ${*:2}"
	on "$@"
}

throughput() {
	on b iperf3 --server --one-off --port $iperf_port >/dev/null &
	wait_until "iperf3 listens" listening b $iperf_port
	on a iperf3 --client $far --port $iperf_port --time $seconds --format g |
		awk '/receiver/ { print "One TCP stream from a to b:", $7, "Gbit/s" }'
	wait $!
}

heading "Two hosts, on the embedded adapter over 9000-byte Ethernet"
two_hosts 9000
show a ipoibd up ib0 --underlay eth0 --address 10.0.0.1/24
show b ipoibd up ib0 --underlay eth0 --address $far/24
show a ping -c 1 $far | sed -n '1p; /bytes from/p'

heading "Datagram mode: one UD queue pair"
throughput

heading "Connected mode: an RC queue pair to each peer"
show a ipoibd mode connected
show b ipoibd mode connected
throughput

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
