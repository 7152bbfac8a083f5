"""Checks that includes and imports point only down the layers of docs/architecture.md, and form no cycle.

It also keeps the hosts' private names in their `_compat.py`.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

#: From the top down. Folders on one line may not use each other.
CPP_LAYERS = [
    ["src/plugins/ggml", "src/plugins/onnxruntime", "python/bindings"],
    ["src/models/runtime"],
    ["src/models/language"],
    ["src/models/layers"],
    ["src/models/store"],
    ["src/engine/c"],
    ["src/engine/layer"],
    ["src/engine/attention"],
    ["src/engine/cpu", "src/engine/cuda", "src/engine/reference"],
    ["src/engine/core"],
    ["src/engine/platform"],
    ["include/headwise"],
]
#: The same within the CPU kernels.
KERNEL_LAYERS = [
    [f"src/engine/cpu/kernels/{name}" for name in names.split()]
    for names in ("table", "forward backward", "products", "scores", "gemv", "gemm", "tiles", "formats", "simd kernels")
]
#: The only paths that may include each kind of header.
CPP_USERS = {
    "kernels/|intrin|arm_neon": r"src/.*/kernels/|src/engine/cuda/|src/engine/core/float_mode\.h",
    r"^(sys/|linux/|(dlfcn|fcntl|io|link|pthread|sched|unistd|windows)\.h|csignal)": (
        "src/engine/platform/|src/plugins/ggml/"
    ),
    "^nanobind/": "python/bindings/",
    r"^headwise/(model|headwise)\.h": r"src/models/|python/bindings/|include/headwise/headwise\.h",
}
PYTHON_LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["_stored_names"],
    ["_diagnostics", "_lessons"],
    ["_inspect"],
    ["transformers", "distributed", "keras", "flash_attn", "llama_cpp", "onnxruntime"],
    ["torch"],
    ["_models"],
    ["_engine"],
    ["_io"],
    ["_core"],
]
#: The only parts that may import each host. Beside the adapters, they are those that run a host's own models.
PYTHON_USERS = {
    "torch": r"(torch|transformers|distributed|flash_attn|_diagnostics)/|_inspect/pretrained",
    "transformers": r"(transformers|_diagnostics)/|_inspect/(pretrained|tokens)",
    "keras": r"keras\.py",
    "llama_cpp": "(llama_cpp|_diagnostics)/",
    "onnx": "(_models/export|onnxruntime|_diagnostics)/",
    "onnx_ir": "(onnxruntime|_diagnostics)/",
    "onnxruntime": "(onnxruntime|_diagnostics)/",
}


#: Only the files below may use a private name of these hosts.
GUARDED_HOSTS = ("torch", "transformers", "keras")
#: `keras.py` is its own `_compat.py`. A tensor subclass cannot be written without private names.
PRIVATE_NAME_USERS = r"\w+/_compat\.py|keras\.py|transformers/_lazy_tensor\.py"


def _layer_of(path: str, layers: Sequence[Sequence[str]]) -> tuple[int, str] | None:
    places = ((depth, name) for depth, names in enumerate(layers) for name in names)
    return next((place for place in places if re.match(rf"{place[1]}[/.]", path)), None)


def _order_faults(uses: Mapping[str, set[str]], layers: Sequence[Sequence[str]]) -> Iterator[str]:
    for path, used in uses.items():
        own = _layer_of(path, layers)
        if own is None:
            yield f"{path} is in no layer"
            continue
        for other in sorted(used):
            if (theirs := _layer_of(other, layers)) and theirs != own and theirs[0] <= own[0]:
                yield f"{path} uses {other}, which is not below it"
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield f"there is a cycle: {' <- '.join(error.args[1])}"


def cpp_faults(root: Path) -> Iterator[str]:
    uses: dict[str, set[str]] = {}
    for file in sorted(file for top in ("include", "src", "python/bindings") for file in (root / top).rglob("*.[hc]*")):
        path = file.relative_to(root).as_posix()
        uses[path] = set()
        for header in re.findall(r'#\s*include\s*[<"](.+?)[>"]', file.read_text()):
            found = ((folder / header).resolve() for folder in (file.parent, root / "src", root / "include"))
            uses[path] |= {other.relative_to(root).as_posix() for other in found if other.is_file()}
            if any(re.search(kind, header) and not re.match(users, path) for kind, users in CPP_USERS.items()):
                yield f"{path} includes {header}"
        if path.startswith("src/plugins/"):
            beyond = (other for other in uses[path] if not re.match(r"src/plugins/|include/headwise/c_api\.h", other))
            yield from (f"{path} uses {other}, which is not the C API" for other in beyond)
    yield from _order_faults(uses, CPP_LAYERS)
    yield from _order_faults({path: used for path, used in uses.items() if "cpu/kernels/" in path}, KERNEL_LAYERS)


def _imported_names(file: Path, package: Sequence[str]) -> Iterator[list[str]]:
    """Those inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def _private_names(file: Path) -> Iterator[str]:
    """A host's, where they are imported or are reached from an imported name. An object's attribute is not seen."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    imported = {
        alias.asname or alias.name.partition(".")[0]: name
        for node in nodes
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.level == 0)
        for alias in node.names
        if (name := f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")).partition(".")[0] in GUARDED_HOSTS
    }
    paths = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    names = {*imported.values(), *(path for path in paths if path.partition(".")[0] in imported)}
    return (name for name in sorted(names) if re.fullmatch(r"[\w.]*\._[a-zA-Z][\w.]*", name))


def _file_of(name: Sequence[str], package: Path) -> str:
    """The innermost module on the way to `name`."""
    stem = "/".join(name)
    found = (path for path in (f"{stem}.py", f"{stem}.pyi", f"{stem}/__init__.py") if (package / path).is_file())
    return next(found, None) or _file_of(name[:-1], package) if name else "__init__.py"


def python_faults(root: Path) -> Iterator[str]:
    package = root / "python/headwise"
    uses: dict[str, set[str]] = {}
    for file in sorted(package.rglob("*.py")):
        path = file.relative_to(package).as_posix()
        uses[path] = set()
        for top, *rest in _imported_names(file, file.relative_to(package.parent).parts[:-1]):
            if top == "headwise":
                uses[path].add(_file_of(rest, package))
            elif not re.match(PYTHON_USERS.get(top, ""), path):
                yield f"{path} imports {top}"
        if not re.match(PRIVATE_NAME_USERS, path):
            yield from (f"{path} uses the private name {name}" for name in _private_names(file))
    yield from _order_faults(uses, PYTHON_LAYERS)


if __name__ == "__main__":
    checkout = Path(__file__).resolve().parents[1]
    sys.exit("\n".join([*cpp_faults(checkout), *python_faults(checkout)]) or 0)
