#!/bin/sh
# Builds one manifest with an image for each tarball of `cargo xtask dist`. Nothing runs in the
# images, so it needs no emulator.
#
#   deploy/build-image.sh cgmeter target/dist/cgmeter-*.tar.gz
#   podman manifest push --all cgmeter REGISTRY/cgmeter:VERSION
set -eu
[ $# -ge 2 ] || { echo "usage: $0 NAME TARBALL..." >&2; exit 2; }
podman=${PODMAN:-podman}
name=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if $podman manifest exists "$name"; then
    $podman manifest rm "$name"
fi
$podman manifest create "$name"

# The roots of trust are the same on every architecture, so this machine's image serves for all.
certificates=${CERTIFICATES:-alpine:3}
$podman image exists "$certificates" || $podman pull "$certificates"
certificates=$($podman image inspect --format '{{.Id}}' "$certificates")

for tarball; do
    case $tarball in
        *-x86_64-*) arch=amd64 ;;
        *-aarch64-*) arch=arm64 ;;
        *-powerpc64le-*) arch=ppc64le ;;
        *-s390x-*) arch=s390x ;;
        *) echo "$0: the name of $tarball does not give its architecture" >&2; exit 2 ;;
    esac
    mkdir "$work/$arch"
    tar -xzf "$tarball" -C "$work/$arch" --strip-components=1
    # No step may come from the cache of another architecture.
    $podman build --no-cache --platform "linux/$arch" --manifest "$name" \
        --build-arg "CERTIFICATES=$certificates" -f "$work/$arch/deploy/Containerfile" "$work/$arch"
done
