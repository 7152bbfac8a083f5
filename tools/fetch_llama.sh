#!/usr/bin/env bash
# fetch_llama.sh VERSION FOLDER: unpacks the llama.cpp inside that release of llama-cpp-python.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" "llama-cpp-python==$1"
mkdir -p "$work/tree" "$(dirname "$2")"
tar -xf "$work"/*.tar.gz -C "$work/tree" --strip-components 3 --wildcards '*/vendor/llama.cpp' --exclude .git
mv "$work/tree" "$2"
