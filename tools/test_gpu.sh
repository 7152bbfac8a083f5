#!/usr/bin/env bash
# Builds and tests the CUDA back end in the current Python environment, offline. That needs PyTorch, pytest, CMake,
# ninja and nanobind.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: $python has no PyTorch that sees a GPU" >&2
  exit 1
fi

cmake --preset cuda -DHEADWISE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python" "$@"
cmake --build build/cuda

cases=build/cuda/tests/cuda/headwise_gpu_cases
HEADWISE_TEST_CASES=${HEADWISE_TEST_CASES:-1500} "$cases"
HEADWISE_CUDA=1 PYTHONPATH=python "$python" -m pytest -q tests/cuda
if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    HEADWISE_TEST_CASES=60 compute-sanitizer --tool "$tool" --error-exitcode 1 "$cases"
  done
else
  echo "Skipped: compute-sanitizer is not installed."
fi
