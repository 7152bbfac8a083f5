#!/usr/bin/env bash
# Installs Headwise as users do, outside the checkout. `--all` adds the ways that only repeat a build:
# `pip install .`, a git URL, and add_subdirectory.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check_pip_install() {
  rm -rf venv
  python3 -m venv venv
  venv/bin/pip install --quiet "$1"
  venv/bin/headwise check
  venv/bin/python "$root/examples/numpy_attention.py"
  venv/bin/headwise bench --shape 1,2,64,16 --rounds 1
}

check_cpp_example() {
  rm -rf example
  cmake -S "$root/examples/cpp" -B example -G Ninja "$@"
  cmake --build example
  example/example
  example/train
}

# This builds an sdist, and then the wheel from that. `make test` has compiled the other instruction sets.
python3 -m build --outdir dist -Ccmake.define.HEADWISE_ISAS=portable "$root"
check_pip_install dist/*.whl

cmake --install "$root/build/dev" --prefix prefix
check_cpp_example -DCMAKE_PREFIX_PATH="$work/prefix"

if [ "${1:-}" = --all ]; then
  check_pip_install "$root"
  check_pip_install "git+file://$root"
  check_cpp_example -DHEADWISE_SOURCE="$root"
fi
