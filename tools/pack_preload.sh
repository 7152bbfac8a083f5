#!/usr/bin/env bash
# Packs the preloaded library of a Linux wheel in dist/ as an archive of its own, for use without Python.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
wheels=(dist/headwise-*manylinux*.whl)
IFS=- read -r _ version _ <<<"$(basename "${wheels[0]}")"
python3 -m zipfile --extract "${wheels[0]}" "$work"
cp LICENSE "$work/headwise/lib/LICENSE.headwise"
tar -czf "dist/headwise-preload-$version-linux-$(uname -m).tar.gz" --owner 0 --group 0 -C "$work/headwise/lib" \
  libheadwise_preload.so LICENSE.headwise
