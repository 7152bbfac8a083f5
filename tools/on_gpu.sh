#!/usr/bin/env bash
# `test-gpu`, `test-gpu-quick` or `bench-gpu`, and then flags for CMake. It works offline in the current Python
# environment, which needs PyTorch, pytest, typer, CMake, ninja and nanobind. With SKIP_BUILD=1 it uses build/cuda and
# the extension as they are, so they may come from another machine.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=$(command -v "${PYTHON:-python3}")
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: $python has no PyTorch that sees a GPU" >&2
  exit 1
fi
if [ -z "${SKIP_BUILD:-}" ]; then
  cmake --preset cuda -DHEADWISE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python" "${@:2}" || exit
  cmake --build build/cuda || exit
fi
export HEADWISE_CUDA=1 PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$PWD/python/headwise:$PWD/build/cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if [ "$1" = bench-gpu ]; then
  read -ra tables <<<"${TABLES:-}"
  exec "$python" -m headwise bench --device cuda "${tables[@]}"
fi

report="" failed=0
# stage NAME SECONDS COMMAND...: a kernel that hangs must not use up the time of the others.
stage() {
  local start=$SECONDS result=passed
  timeout --kill-after 5 "$2" "${@:3}" || { result="FAILED with status $?" && failed=1; }
  report+="$1: $result, in $((SECONDS - start)) s"$'\n'
}

cases=build/cuda/tests/cuda/headwise_gpu_cases
if [ "$1" = test-gpu-quick ]; then
  stage "device memory" 20 env HEADWISE_TEST_CASES=100 "$cases"
  stage "managed memory" 15 env HEADWISE_TEST_CASES=20 "$cases" managed
  stage PyTorch 25 "$python" -m pytest -q tests/cuda -k "every_option or current_stream or adapters"
else
  stage "device memory" 300 env HEADWISE_TEST_CASES="${HEADWISE_TEST_CASES:-1500}" "$cases"
  stage "managed memory" 120 env HEADWISE_TEST_CASES=300 "$cases" managed
  stage PyTorch 600 "$python" -m pytest -q tests/cuda
  for tool in memcheck racecheck; do
    if command -v compute-sanitizer >/dev/null; then
      stage "$tool" 600 env HEADWISE_TEST_CASES=60 compute-sanitizer --tool "$tool" --error-exitcode 1 "$cases"
    else
      report+="$tool: skipped, as compute-sanitizer is not installed"$'\n'
    fi
  done
fi
printf '\n%s' "$report"
exit $failed
