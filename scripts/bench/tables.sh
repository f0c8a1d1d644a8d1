# shellcheck shell=bash disable=SC2154 # bench.sh names the file
# Markdown tables from the file $results, in which each line has a figure's name, a
# row's name and one round's value, between tabs.

# query FILTER [OPTION]...: runs jq on an object of figures, each an object of rows, each a list of values.
query() {
	jq -Rrn "${@:2}" '
		def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
		def short: (if . >= 100 then 1 elif . >= 10 then 10 elif . >= 0.1 then 100 else 1000 end) as $scale
			| (. * $scale | round) / $scale | tostring;
		def spread: if min == max then "" else " (\(min | short)–\(max | short))" end;
		reduce (inputs | split("\t")) as [$figure, $row, $value] ({}; .[$figure][$row] += [$value | tonumber]) | '"$1" "$results"
}

row() {
	printf '| %s ' "$@"
	say '|'
}

# heading COLUMN...: starts a table, whose columns after the first hold numbers.
heading() {
	say
	row "$@"
	printf '|---'
	printf '|--:%.0s' "${@:2}"
	say '|'
}

# value FIGURE ROW: the median, and the spread.
value() {
	# shellcheck disable=SC2016 # jq's variables
	query '.[$figure][$row] | if . then (median | short) + spread else "" end' --arg figure "$1" --arg row "$2"
}

# table CORNER FIGURE=COLUMN...: those figures, for each row that the first one has.
table() {
	local corner=$1 name figure cells
	shift
	heading "$corner" "${@#*=}"
	# shellcheck disable=SC2016 # jq's variables
	query '.[$figure] | keys_unsorted[]' --arg figure "${1%%=*}" | while read -r name; do
		cells=()
		for figure in "${@%%=*}"; do cells+=("$(value "$figure" "$name")"); done
		row "$name" "${cells[@]}"
	done
}

# judged TARGET FIGURE ROW [BASE [BASE'S FIGURE]]: the row's median, or that of its
# ratios to the base in the same round. It is bold if it misses a target such as "≥ 2".
judged() {
	# shellcheck disable=SC2016 # jq's variables
	query '(if $base == "" then .[$figure][$row] else [.[$figure][$row], .[$under][$base]] | transpose | map(.[0] / .[1]) end)
		| median as $median | ($target | split(" ")) as [$sign, $number] | ($number // 0 | tonumber) as $limit
		| if {"≥": ($median < $limit), "≤": ($median > $limit), "<": ($median >= $limit)}[$sign // ""]
			then "**\($median | short)**" else $median | short end + spread' \
		--arg target "$1" --arg figure "$2" --arg row "$3" --arg base "${4:-}" --arg under "${5:-$2}"
}

# target LABEL TARGET FIGURE ROW [BASE [BASE'S FIGURE]]: a table's row with one result.
target() {
	local result
	result=$(judged "${@:2}")
	row "$1" "$2" "$result"
}

# for_both_modes LABEL TARGET FIGURE BASE [CONNECTED MODE'S BASE]: a row with a result for each mode.
for_both_modes() {
	local datagram connected
	datagram=$(judged "$2" "$3" "ipoibd, datagram" "$4")
	connected=$(judged "$2" "$3" "ipoibd, connected" "${5:-$4}")
	row "$1" "$2" "$datagram" "$connected"
}
