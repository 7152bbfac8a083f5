"""Starts llama.cpp's own programs with the back end."""

import logging
import mmap
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import _headers
from ._build import build_backend


def _has_ggml_inside(program: Path) -> bool:
    with program.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(b"GGML_BACKEND_PATH") >= 0 > contents.find(b"libggml.so")


def _environment(backend: Path) -> dict[str, str]:
    other = os.environ.get("GGML_BACKEND_PATH")
    if other and Path(other).parent != backend.parent:
        raise ValueError(f"GGML_BACKEND_PATH already names {other}, and ggml loads only one back end so; unset it")
    environment = os.environ | {"GGML_BACKEND_PATH": str(backend)}
    # LD_PRELOAD cannot hold a path with a space.
    for name, entry in (("LD_PRELOAD", backend.name), ("LD_LIBRARY_PATH", str(backend.parent))):
        environment[name] = ":".join(filter(None, (environment.get(name), entry)))
    return environment


def become(command: Sequence[str], source: Path | None) -> NoReturn:
    """The program takes this process over, and so its signals and its exit status."""
    found = shutil.which(command[0])
    if found is None:
        raise ValueError(f"there is no program {command[0]!r} on the PATH or at that path")
    program = Path(found)
    if source is not None:
        headers = _headers.of_tree(source)
    else:
        headers = _headers.of_program(program) or _headers.remembered() or _headers.of_python_package()
    environment = _environment(build_backend(headers))
    if _has_ggml_inside(program):
        logging.getLogger("headwise").warning(
            "%s has ggml linked statically, so it runs without Headwise; build it with -DBUILD_SHARED_LIBS=ON", program
        )
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, and so they would be by the program.
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(program, list(command), environment)
