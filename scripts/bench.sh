#!/usr/bin/env bash
# Takes the figures of docs/performance.md, which explains them, and prints them as
# that page's tables. A part's links are all up all the time, and each round measures
# each in turn, so that a noisy machine is unfair to none.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/bench/links.sh
. "$root/scripts/bench/links.sh"
# shellcheck source=scripts/bench/measure.sh
. "$root/scripts/bench/measure.sh"
# shellcheck source=scripts/bench/tables.sh
. "$root/scripts/bench/tables.sh"
# shellcheck source=scripts/bench/embedded.sh
. "$root/scripts/bench/embedded.sh"
# shellcheck source=scripts/bench/lab.sh
. "$root/scripts/bench/lab.sh"

shopt -s inherit_errexit
readonly embedded_parts=(links software latency release switch auto ethernet neighbours idle)
readonly page=$root/docs/performance.md

usage() {
	cat <<'END'
usage: scripts/bench.sh [OPTION]... [PART]...

Parts (default: all):
  links       TCP against VXLAN, wireguard-go and the bare forwarder
  software    the same with UDP segmentation done in software
  latency     round trips and small UDP
  release     processor time for sparse traffic, and TCP, against the first release
  switch      the time of a switch, and TCP while switching ten times a second
  auto        mode auto: TCP, and connections held among 64 hosts
  ethernet    TCP with --ethernet against the TUN
  neighbours  TCP with 1000 neighbours known
  idle        processor time and memory of an idle daemon
  embedded    all of the above, in about 6 minutes
  lab         against Linux's IPoIB on emulated adapters, in about 5 minutes; needs root

Options:
  --rounds N        rounds of each measurement (default 5)
  --seconds N       length of one measurement outside the lab (default 1)
  --mtu N           one underlay MTU, instead of 9000 and for links also 1500
  --set KEY=VALUE   a tunable for the daemons outside the lab
  --update          also put the tables in docs/performance.md, and draw docs/switch.svg
END
}

options=() parts=() tunables=() mtus=(9000 1500) rounds=5 seconds=1 update=false
while (($#)); do
	case $1 in
	--rounds | --seconds | --mtu) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a positive number" ;;&
	--set) (($# > 1)) || die "$1 needs a value" ;;&
	--rounds | --seconds | --mtu | --set) options+=("$1" "$2") ;;&
	--rounds) rounds=$2 && shift ;;
	--seconds) seconds=$2 && shift ;;
	--mtu) mtus=("$2") && shift ;;
	--set) tunables+=(--set "$2") && shift ;;
	--update) update=true ;;
	embedded) parts+=("${embedded_parts[@]}") ;;
	-h | --help) usage && exit ;;
	*)
		[[ " ${embedded_parts[*]} lab " == *" $1 "* ]] || die "unknown argument '$1': see --help"
		parts+=("$1")
		;;
	esac
	shift
done
((${#parts[@]})) || parts=("${embedded_parts[@]}" lab)
mtu=${mtus[0]}

# Each part outside the lab has a world of its own.
if isolated; then
	results=$scratch/results
	ip netns add a
	ip netns add b
	start_iperf
	"part_${parts[0]}"
	exit
fi

wanted() { [[ " ${parts[*]} " =~ \ ($1)\  ]]; }

build_all() {
	package_of[wg]=wireguard-tools
	need ip ss ping iperf3 ethtool jq wg
	build ./test/forwarder
	if wanted 'links|software|latency'; then
		GOBIN=$bin go install "$(go list -C "$root" -m -f '{{.Path}}@{{.Version}}' golang.zx2c4.com/wireguard)"
	fi
	if wanted release; then go run -C "$root" ./test/promises/cmd/build-releases "$bin/releases"; fi
}

# put_in_page PART FILE: replaces what stands between the part's two marks.
put_in_page() {
	grep -qxF "<!-- bench.sh $1 -->" "$page" || die "$page has no place for the part $1"
	awk -v mark="<!-- bench.sh $1 -->" -v file="$2" '
		$0 == "<!-- end -->" { inside = 0 }
		!inside { print }
		$0 == mark { inside = 1; while ((getline line <file) > 0) print line }' "$page" >"$work/page"
	cat "$work/page" >"$page"
}

run_part() {
	local load
	read -r load _ </proc/loadavg
	if [[ $1 == lab ]]; then
		results=$work/results
		part_lab
	else
		(isolate "$0" "${options[@]}" "$1")
	fi
	# shellcheck disable=SC2016 # Markdown's backquotes
	printf '\n<sub>`scripts/bench.sh %s`: %s rounds on %s cores of %s, Linux %s; load average %s at the start.</sub>\n' \
		"${options[*]}${options[*]:+ }$1" "$rounds" "$(nproc)" \
		"$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)" "$(uname -r | cut -d . -f 1,2)" "$load"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
say "Building"
build_all
for part in "${parts[@]}"; do
	printf '\n== %s\n' "$part"
	run_part "$part" | tee "$work/tables"
	if $update; then put_in_page "$part" "$work/tables"; fi
done
