"""Checks that includes and imports point only down the layers of docs/architecture.md."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "python/headwise"

#: What each C++ folder may include, besides itself and the public headers.
CPP_LAYERS = {
    "include/headwise": set(),
    "src/core": set(),
    "src/reference": {"core"},
    "src/cpu": {"core"},
    "src/cuda": {"core"},
    "src/attention": {"core", "cpu", "cuda", "reference"},
    "src/nn": {"core", "cpu", "attention"},
    "src/neural": {"core", "nn"},
    "src/store": {"core"},
    "src/model": {"core", "cpu", "nn", "neural", "store"},
    "python/bindings": {"core", "cpu", "cuda", "reference", "attention", "nn", "neural", "store", "model"},
}
#: A part of the package may import those of its own level or below. Unlisted parts are level 0.
PYTHON_LEVELS = {
    "torch": 1,
    "transformers": 2,
    "keras": 2,
    "distributed": 2,
    "_bench": 3,
    "_demo": 3,
    "_pretrained": 3,
    "cli": 4,
    "__main__": 4,
}
#: The only parts that may import each framework.
FRAMEWORK_USERS = {
    "torch": {"torch", "transformers", "distributed", "_bench", "_demo", "_pretrained"},
    "transformers": {"transformers", "_bench", "_demo", "_pretrained"},
    "keras": {"keras"},
    "onnx": {"_export", "_bench"},
}
#: These reach up, inside a function, once a PyTorch tensor has arrived.
TENSOR_HANDOFFS = {("_frameworks", "torch"), ("_layer", "torch")}


def cpp_faults() -> Iterator[str]:
    for source in sorted(ROOT.glob("src/*")):
        if f"src/{source.name}" not in CPP_LAYERS:
            yield f"src/{source.name} is in no layer"
    for folder, allowed in CPP_LAYERS.items():
        for path in sorted((ROOT / folder).rglob("*.[hc]*")):
            for header in re.findall(r'#include [<"](.+?)[>"]', path.read_text()):
                layer = header.partition("/")[0]
                is_upward = f"src/{layer}" in CPP_LAYERS and layer not in {*allowed, Path(folder).name}
                is_simd = re.search("kernels/|intrin|arm_neon", header) and folder not in ("src/cpu", "src/cuda")
                is_simd = is_simd and path != ROOT / "src/core/float_mode.h"
                if is_upward or is_simd or (layer == "nanobind" and folder != "python/bindings"):
                    yield f"{path.relative_to(ROOT)} includes {header}"


def imported_modules(path: Path) -> Iterator[list[str]]:
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def python_faults() -> Iterator[str]:
    for path in sorted(PACKAGE.rglob("*.py")):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            if module[0] == "headwise" and len(module) > 1:
                is_downward = PYTHON_LEVELS.get(module[1], 0) <= PYTHON_LEVELS.get(part, 0)
                allowed = is_downward or (part, module[1]) in TENSOR_HANDOFFS
            else:
                allowed = part in FRAMEWORK_USERS.get(module[0], {part})
            if not allowed:
                yield f"{path.relative_to(ROOT)} imports {'.'.join(module)}"


if __name__ == "__main__":
    sys.exit("\n".join([*cpp_faults(), *python_faults()]) or 0)
