#!/usr/bin/env bash
# Builds the CUDA library for sm_80 and sm_90 with no GPU, fetching nvcc if there is none. A register spill in a tile
# kernel fails it.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v nvcc >/dev/null; then
  export CUDACXX=$PWD/build/nvcc/nvidia/cu13/bin/nvcc
  if [ ! -x "$CUDACXX" ]; then
    python -m pip install --quiet --target build/nvcc "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
    ln -sfn lib build/nvcc/nvidia/cu13/lib64
  fi
fi
make cuda

# With a GPU and an nvcc that is too old, the automatic build goes on without CUDA.
old=$PWD/build/old_nvcc
rm -rf "$old" && mkdir "$old"
printf '#!/bin/sh\necho 8.6\n' >"$old/nvidia-smi"
printf '#!/bin/sh\necho "sm_86 release 11.8, V11.8.89"\n' >"$old/nvcc"
chmod +x "$old"/*
PATH=$old:$PATH cmake -S . -B "$old/build" -G Ninja -DCMAKE_CUDA_COMPILER="$old/nvcc" >"$old/log" 2>&1
grep 'built without CUDA' "$old/log"

# The library must load, and the CPU kernels must work beside it, with or without a driver.
HEADWISE_CUDA=1 HEADWISE_CUDA_LIBRARY=build/cuda/libheadwise_cuda.so headwise check --no-hosts >build/cuda/check.txt
grep -E '^CUDA: (in use|the CUDA kernels cannot run here)' build/cuda/check.txt
