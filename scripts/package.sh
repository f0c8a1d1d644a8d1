#!/usr/bin/env bash
# Builds a .deb and an .rpm for each architecture, into dist/.
#
#   scripts/package.sh [amd64|arm64]...
#
# VERSION and MAINTAINER override what the packages say of themselves, and DIST
# where they go. NFPM names an nfpm to use in place of the pinned one, which Go
# builds on first use.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly nfpm_package=github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.45.2

die() {
	echo "package.sh: $*" >&2
	exit 1
}

# A tag v1.2.3 gives 1.2.3. Other commits get a version that sorts after their
# last tag and by date, in characters that both dpkg and rpm take.
source_version() {
	local tag commit
	if tag=$(git describe --tags --match 'v[0-9]*' --exact-match 2>/dev/null); then
		tr - '~' <<<"${tag#v}"
		return
	fi
	tag=$(git describe --tags --match 'v[0-9]*' --abbrev=0 2>/dev/null) || tag=v0.0.0
	commit=$(TZ=UTC git log -1 --date=format-local:%Y%m%d%H%M%S --format=+git%cd.%h 2>/dev/null) || commit=
	tr - '~' <<<"${tag#v}$commit"
}

architectures=("$@")
((${#architectures[@]})) || architectures=(amd64 arm64)
for arch in "${architectures[@]}"; do
	[[ $arch == amd64 || $arch == arm64 ]] || die "unknown architecture '$arch': use amd64 or arm64"
done
command -v go >/dev/null || die "Go is not installed: see go.mod for the version"

VERSION=${VERSION:-$(source_version)}
[[ $VERSION =~ ^[0-9][A-Za-z0-9.+~]*$ ]] ||
	die "VERSION '$VERSION' will not do for a package: begin with a digit, and use letters, digits, '.', '+' and '~'"
MAINTAINER=${MAINTAINER:-The ipoibd authors}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
STAGE=$(mktemp -d)
trap 'rm -rf "$STAGE"' EXIT
export VERSION MAINTAINER SOURCE_DATE_EPOCH STAGE

if [[ -z ${NFPM:-} ]]; then
	GOBIN=$STAGE go install "$nfpm_package"
	NFPM=$STAGE/nfpm
fi

gzip -9n <packaging/ipoibd.8 >"$STAGE/ipoibd.8.gz"
chmod 644 "$STAGE/ipoibd.8.gz"
mkdir -p "${DIST:=dist}"
for arch in "${architectures[@]}"; do
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch \
		go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o "$STAGE/ipoibd" ./cmd/ipoibd
	for format in deb rpm; do
		GOARCH=$arch "$NFPM" package --config packaging/nfpm.yaml --packager "$format" --target "$DIST/"
	done
done
