#!/usr/bin/env bash
# Installs from dist/ into a new environment of each Python that is named, with no compiler on the path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The preloaded library alone needs nothing but glibc 2.28.
tar -xf "$root"/dist/headwise-preload-*.tar.gz
test -z "$(LD_PRELOAD=$work/libheadwise_preload.so /bin/true 2>&1)"
test -z "$(objdump -p libheadwise_preload.so | grep NEEDED | grep -vE ' (lib(c|m|dl|pthread)\.so|ld-linux)')"
test "$( (echo GLIBC_2.28; objdump -p libheadwise_preload.so | grep -oE 'GLIBC_[0-9.]+') | sort -V | tail -1)" = GLIBC_2.28

for version; do
  micromamba create --quiet --yes --prefix "$work/$version" --channel conda-forge "python=$version" pip
  (
    PATH=$work/$version/bin
    pip install --quiet --no-deps --no-index --only-binary :all: --find-links "$root/dist" headwise
    pip install --quiet --no-compile --only-binary :all: headwise
    for isa in $(python -c 'from headwise import _core; print(*_core.build_info()[3])'); do
      HEADWISE_ISA=$isa headwise check
    done
    test -f "$(headwise llama path)"
    python "$root/examples/numpy_attention.py"
    python -c 'import ctypes, headwise; ctypes.CDLL(headwise.__path__[0] + "/lib/libheadwise_onnxruntime.so")'
  )
done
