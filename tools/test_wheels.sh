#!/usr/bin/env bash
# Installs from dist/ into a new environment of each Python that is named, with no compiler on the path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for version; do
  micromamba create --quiet --yes --prefix "$work/$version" --channel conda-forge "python=$version" pip
  (
    PATH=$work/$version/bin
    pip install --quiet --no-deps --no-index --only-binary :all: --find-links "$root/dist" headwise
    pip install --quiet --no-compile --only-binary :all: headwise
    for isa in $(python -c 'from headwise import _core; print(*_core.build_info()[3])'); do
      HEADWISE_ISA=$isa headwise check
    done
    python "$root/examples/numpy_attention.py"
    python -c 'import ctypes, headwise; ctypes.CDLL(headwise.__path__[0] + "/lib/libheadwise_onnxruntime.so")'
  )
done
