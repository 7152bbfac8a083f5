#!/usr/bin/env bash
# Builds and tests the package with the `oldest` versions that pyproject.toml allows, or with the `newest`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/build/$1
rm -rf "$work"
"${PYTHON:-python3}" -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH
pip install --quiet "pip>=25.1"

touch "$work/versions.txt"
if [ "$1" = oldest ]; then
  grep -oE '"[a-z][a-z0-9_-]*>=[0-9.]+"' "$root/pyproject.toml" | tr -d '"' | sed 's/>=/==/' | sort -u >"$work/versions.txt"
fi
install=(pip install --quiet --no-compile --constraint "$work/versions.txt")
cd "$root"
"${install[@]}" --group build
"${install[@]}" --no-build-isolation --group test ruff ".[torch,transformers,audio,keras,onnxruntime,bench]"
pip freeze >"$work/installed.txt"
pytest -q -m "not pretrained" --numprocesses 2 --dist worksteal
