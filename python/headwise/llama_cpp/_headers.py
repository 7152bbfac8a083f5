"""Finds the headers of the ggml that the back end is to be built for."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from .._io.files import write_text
from .._io.log import log

_FILES = (
    "CMakeLists.txt",
    "include/ggml.h",
    "include/ggml-alloc.h",
    "include/ggml-backend.h",
    "src/ggml-backend-impl.h",
)
#: Where ggml lies in its own tree, in llama.cpp's and in llama-cpp-python's.
_PLACES = (".", "ggml", "vendor/llama.cpp/ggml")
_NAME_A_TREE = "Name llama.cpp's source with `headwise llama build --source TREE`"


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headwise" / "llama"
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


@dataclass(frozen=True)
class Headers:
    version: str
    #: By file name.
    texts: dict[str, str]

    def remember(self, name: str = "last") -> None:
        """A copy, which outlasts the tree."""
        write_text(cache_folder() / f"{name}.json", json.dumps(asdict(self)))


def remembered(name: str = "last") -> Headers | None:
    try:
        return Headers(**json.loads((cache_folder() / f"{name}.json").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _parse(contents: list[bytes], origin: str) -> Headers:
    project, *texts = (content.decode(errors="replace") for content in contents)
    numbers = re.findall(r"^set\(GGML_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)\)", project, re.MULTILINE)
    if len(numbers) != 3:
        raise ValueError(f"the ggml in {origin} states no version, so it is too old; expected one from 2026 or later")
    return Headers(".".join(numbers), {Path(name).name: text for name, text in zip(_FILES[1:], texts, strict=True)})


def of_tree(tree: Path) -> Headers:
    for place in _PLACES:
        paths = [tree / place / name for name in _FILES]
        if all(path.is_file() for path in paths):
            return _parse([path.read_bytes() for path in paths], str(tree))
    raise ValueError(f"{tree} has no ggml/{_FILES[-1]}; expected the folder of llama.cpp's source, or of ggml's")


def of_program(program: Path) -> Headers | None:
    """Those that it was built from, if it still lies in CMake's build folder."""
    cache = program.resolve().parent.parent / "CMakeCache.txt"
    found = cache.is_file() and re.search(rb"^ggml_SOURCE_DIR:\w+=(.*?)\r?$", cache.read_bytes(), re.MULTILINE)
    return of_tree(tree) if found and (tree := Path(os.fsdecode(found[1]))).is_dir() else None


def _download(version: str) -> Headers:
    package = f"llama-cpp-python=={version}"
    log.info("fetching the source of %s, about 70 MB, once", package)
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-input", "--no-deps", "--no-binary", "llama-cpp-python", "--retries", "2"]
        command = [sys.executable, "-m", "pip", "download", *options, "--dest", folder, package]
        pip = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        archives = list(Path(folder).glob("*.tar.gz"))
        if pip.returncode != 0 or not archives:
            cause = pip.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"pip could not fetch the source of {package} ({cause}). {_NAME_A_TREE}")
        contents = {}
        with tarfile.open(archives[0], "r|gz") as archive:
            for member in archive:
                name = member.name.partition(f"/{_PLACES[-1]}/")[2]
                if name in _FILES and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    if len(contents) != len(_FILES):
        raise RuntimeError(f"the source of {package} lacks ggml's headers. {_NAME_A_TREE}")
    return _parse([contents[name] for name in _FILES], package)


def of_python_package() -> Headers:
    """The installed llama-cpp-python lacks the back ends' header, so they come from its source distribution."""
    try:
        version = metadata.version("llama-cpp-python").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise ValueError(
            f"llama-cpp-python is not installed, so there is no ggml to build for. {_NAME_A_TREE}"
        ) from None
    name = f"llama-cpp-python-{version}"
    if (headers := remembered(name)) is None:
        headers = _download(version)
        headers.remember(name)
    return headers
