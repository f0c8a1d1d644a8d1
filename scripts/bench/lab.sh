# shellcheck shell=bash disable=SC2154 # bench.sh sets the options
# The part that runs in the lab. test/lab/speed_test.go takes its figures.

part_lab() {
	IPOIBD_ROUNDS=$rounds go test -C "$root" -tags lab ./test/lab -count 1 -timeout 1h -v -run '^$' -bench '^BenchmarkSpeed$' -benchtime 1x \
		>"$work/lab" 2>&1 || die "the lab failed: $(<"$work/lab")"
	sed -n 's/^ *\([^\t]*\t[^\t]*\t[-+.e0-9]*\)$/\1/p' "$work/lab" >"$results"
	[[ -s $results ]] || die "the lab did not run: $(<"$work/lab")"
	lab_tables
	if $update; then "$root/scripts/chart.sh" "$results" >"$root/docs/switch.svg"; fi
}

# by_phase LABEL FIGURE: a row of what the daemons counted.
by_phase() { row "$1" "$(value "$2" datagram)" "$(value "$2" switched)" "$(value "$2" connected)"; }

# by_contender LABEL SUFFIX: a row for each contender.
by_contender() {
	local name
	for name in Linux ipoibd; do
		row "$name, $1" "$(value "datagram$2" $name)" "$(value "switched$2" $name)" "$(value "connected$2" $name)"
	done
}

lab_tables() {
	heading "One TCP connection" "In datagram mode" "The same after the switch" "Opened in connected mode"
	by_contender Mbit/s ""
	by_contender "the guest's processor seconds per GiB" " time"
	by_phase "ipoibd's mean message, bytes" message
	by_phase "Bytes copied into registered memory, % of those sent" copied
	by_phase "System calls per MiB, both ends" system_calls
	by_phase "Library calls per MiB, both ends" library_calls
	by_phase "Completions per MiB, both ends" completions

	heading Figure Target Result
	target "Datagram mode ÷ Linux's" "≥ 1" datagram ipoibd Linux
	target "A connection from before the switch ÷ the same on Linux" "≥ 2" switched ipoibd Linux
	target "Its mean RC message, bytes" "≥ 30000" message switched
	target "A new connection ÷ Linux's" "≥ 0.9" connected ipoibd Linux
	target "An idle daemon, resident MiB" "< 40" resident idle
	target "Of those, pinned" "" pinned idle
	target "Resident MiB with connections both ways" "" resident "after the runs"
	target "Time to resolve an address by the subnet administrator ÷ from the table" "" resolving administrator table
	target "The same through the control socket" "" "resolving by socket" administrator table
}
