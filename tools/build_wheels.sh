#!/usr/bin/env bash
# Builds manylinux_2_28 wheels into dist/, with conda-forge's compiler and Pythons. The arguments are Python versions.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/wheels

environment() {
  [ -d "$work/$1" ] || micromamba create --quiet --yes --prefix "$work/$1" --channel conda-forge "${@:2}"
}

environment compiler gxx_impl_linux-64=14 sysroot_linux-64=2.28
export CXX=$work/compiler/bin/x86_64-conda-linux-gnu-g++ HEADWISE_BUILD_CUDA=OFF
# The systems of that age have too old a C++ library, so each file holds a private one. libgcc stays shared: a thread
# that Python ends is unwound by the system's.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-Bsymbolic"

rm -rf "$work/raw" dist/*manylinux*.whl
for version; do
  environment "python$version" "python=$version" pip
  PIP_BUILD_CONSTRAINT=$PWD/constraints.txt "$work/python$version/bin/python" -m pip wheel --quiet --no-deps \
    --wheel-dir "$work/raw" -C build-dir="$work/cmake" -C cmake.args="${CMAKE_FLAGS:-}" .
done
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist "$work"/raw/*.whl
for wheel in dist/*manylinux*.whl; do
  if [[ $wheel == *-abi3-* ]]; then abi3audit --strict --summary "$wheel"; fi
done
