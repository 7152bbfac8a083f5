#!/usr/bin/env bash
# Installs Headwise as users do, outside the checkout. `--all` adds the ways that only repeat a build:
# `pip install .`, a git URL, and add_subdirectory with the models.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check_pip_install() {
  rm -rf venv
  python3 -m venv venv
  venv/bin/pip install --quiet --no-compile "$@"
  venv/bin/headwise check
  venv/bin/python "$root/examples/numpy_attention.py"
  venv/bin/headwise bench --shape 1,2,64,16 --rounds 1
}

# The README's first examples. In place of the extras' downloads, the new environment sees the libraries of .venv. Python
# does not read the .pth files in those folders, so it cannot see the checkout's Headwise.
check_readme() {
  printf '%s\n' "$root"/.venv/lib/python*/site-packages "$root/build/recipes" "$root/tests/recipes" \
    >"$(echo venv/lib/python*/site-packages)/extras.pth"
  PATH=$work/venv/bin:$PATH python "$root/tests/recipes/readme.py" "$work/venv"
}

# The wheel must have the instruction sets of the development build, and each must match the reference.
check_every_kernel() {
  local list='from headwise import _core; print(*_core.build_info()[3])'
  local isas
  isas=$(venv/bin/python -c "$list")
  test "$isas" = "$(python3 -c "$list")"
  for isa in $isas; do HEADWISE_ISA=$isa venv/bin/headwise check; done
}

# The operator library must find the C library beside it, and the ggml back end needs its source.
check_plugins() {
  local package
  package=$(echo "$work"/venv/lib/python*/site-packages/headwise)
  venv/bin/python -c "import ctypes; ctypes.CDLL('$package/lib/libheadwise_onnxruntime.so').RegisterCustomOps"
  diff -r --exclude preload "$root/src/plugins/ggml" "$package/plugins/ggml"
}

check_engine_alone() {
  rm -rf engine
  cmake -S "$root/tests/engine_alone" -B engine -G Ninja "$@"
  cmake --build engine
  engine/example
}

# With the folder that holds headwise.pc.
check_pkg_config() {
  local flags
  flags=$(PKG_CONFIG_PATH=$1 pkg-config --cflags --libs headwise)
  "${CC:-cc}" -std=c99 "$root/examples/c/main.c" $flags -Wl,-rpath,"$1/.." -o example_c
  ./example_c
}

# Follows docs/c.md with the installed wheel.
check_c_page() {
  snippets() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$root/docs/c.md"; }
  snippets c >main.c
  PATH=$work/venv/bin:$PATH sh -ec "$(snippets sh)"
  test "$(./main)" = "0.33 0.67"
}

check_cpp_example() {
  rm -rf example
  cmake -S "$root/examples/cpp" -B example -G Ninja "$@"
  cmake --build example
  example/example
  example/train
}

# The wheel comes from the sdist, with every kernel. It is built where `make test` builds, and with the same name for the
# compiler, so that ccache has its objects.
python3 -m build --sdist --outdir dist "$root"
tar -xf dist/*.tar.gz
(cd headwise-*/ && CCACHE_BASEDIR=$PWD CXX=${CXX:-c++} python3 -m build --wheel --outdir ../dist \
  -Cbuild-dir=build/dev -Ccmake.args="${CMAKE_FLAGS:-}")
check_pip_install dist/*.whl
check_every_kernel
check_plugins
check_c_page
check_readme

cmake --build "$root/build/dev" --target headwise headwise_engine headwise_models headwise_c headwise_onnxruntime
cmake --install "$root/build/dev" --prefix prefix
check_cpp_example -DCMAKE_PREFIX_PATH="$work/prefix"
check_engine_alone -DCMAKE_PREFIX_PATH="$work/prefix"
"${CXX:-c++}" -std=c++20 -pthread "$root/examples/cpp/train.cpp" -Iprefix/include -L"$(echo prefix/lib*)" -lheadwise
check_pkg_config "$(echo "$work"/prefix/lib*/pkgconfig)"
cmake -S "$root/examples/c" -B c -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build c
c/example

check_engine_alone -DHEADWISE_SOURCE="$root" -DHEADWISE_ISAS=portable
commands=$(ninja -C engine -t commands | grep -e ' -c .*headwise' | grep -v examples/cpp)
if grep -q headwise_models <<<"$commands" || grep -qv -e ' -O[23] ' <<<"$commands"; then
  echo "error: a project that links the engine alone compiles the models, or leaves the engine unoptimised" >&2
  exit 1
fi

if [ "${1:-}" = --all ]; then
  check_pip_install "$root"
  check_readme
  # It installs the last commit. pip clones that under TMPDIR, where ccache then sees the same relative paths as above.
  # Debian 12's pip takes such a URL only if it names a host.
  TMPDIR=$work CCACHE_BASEDIR=$work CXX=${CXX:-c++} check_pip_install "headwise @ git+file://localhost$root" \
    --config-settings build-dir=build/dev --config-settings cmake.args="${CMAKE_FLAGS:-}"
  check_readme
  check_cpp_example -DHEADWISE_SOURCE="$root"
fi
