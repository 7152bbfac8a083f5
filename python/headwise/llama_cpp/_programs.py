"""Starts a program that uses ggml with Headwise's attention."""

import logging
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import _headers, _inspection, _preload, _watcher
from ._build import build_backend

_log = logging.getLogger("headwise")


def _preloading(library: Path) -> dict[str, str]:
    entries = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # LD_PRELOAD cannot hold a space.
        entries = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, (os.environ.get(name), entry))) for name, entry in entries.items()}


def _with_backend(program: Path, source: Path | None) -> dict[str, str]:
    if source is not None:
        headers = _headers.of_tree(source)
    else:
        headers = _headers.of_program(program) or _headers.remembered() or _headers.of_python_package()
    backend = build_backend(headers)
    other = os.environ.get("GGML_BACKEND_PATH")
    if other and Path(other).parent != backend.parent:
        raise ValueError(f"GGML_BACKEND_PATH already names {other}, and ggml loads only one back end so; unset it")
    return {"GGML_BACKEND_PATH": str(backend), **_preloading(backend)}


def _idle_reason(program: Path, arguments: Sequence[str]) -> str:
    if program.name == "ollama" and not {"serve", "start"} & set(arguments[:1]):
        return "Ollama's models run in its server, so start that with `headwise llama run -- ollama serve`"
    return (
        "it ran no model, or every layer on a GPU, or one without fused attention; or its ggml cannot be reached, "
        "as when it is linked statically. For a build with link-time optimization, pass --source TREE"
    )


def become(command: Sequence[str], source: Path | None) -> NoReturn:
    """The program takes this process over, and so its signals and its exit status."""
    found = shutil.which(command[0])
    if found is None:
        raise ValueError(f"there is no program {command[0]!r} on the PATH or at that path")
    program, arguments = Path(found), command[1:]
    fused = _inspection.fused_attention(program, arguments, os.environ)
    # A script may start Ollama, and no other program reads this.
    environment = {"OLLAMA_FLASH_ATTENTION": "1", **os.environ, **fused.environment}
    is_preloaded = source is None and _preload.LIBRARY.is_file()
    environment |= _preloading(_preload.library_path()) if is_preloaded else _with_backend(program, source)
    if reason := _inspection.unreachable_reason(program):
        _log.warning("%s runs without Headwise: %s", program, reason)
        environment = dict(os.environ)
    elif fused.turned_off_by:
        _log.warning("idle: fused attention is off, by %s", fused.turned_off_by)
    else:
        if fused.arguments:
            _log.info("adding %s, which turns fused attention on", " ".join(fused.arguments))
            arguments = [*arguments, *fused.arguments]
        if is_preloaded:
            cause = _idle_reason(program, arguments)
            environment |= _watcher.start(f"headwise: {program.name} ended without a call of Headwise: {cause}")
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, and so they would be by the program.
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(program, [command[0], *arguments], environment)
