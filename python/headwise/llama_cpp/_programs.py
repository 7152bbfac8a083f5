"""Starts a program that uses ggml with Headwise's attention."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import _headers, _inspection, _preload, _watcher
from ._build import build_backend

_NO_CALL = "it ran no model, or every layer on a GPU, or its ggml is linked in a way that preloading cannot reach"


def _say(line: str) -> None:
    """In the form of the library's own lines, among the program's."""
    print(f"headwise: {line}", file=sys.stderr, flush=True)


def _preload_environment(library: Path) -> dict[str, str]:
    entries = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # LD_PRELOAD cannot hold a space.
        entries = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, (os.environ.get(name), entry))) for name, entry in entries.items()}


def _backend_environment(program: Path, source: Path | None) -> dict[str, str]:
    if source is not None:
        headers = _headers.of_tree(source)
    else:
        headers = _headers.of_program(program) or _headers.remembered() or _headers.of_python_package()
    backend = build_backend(headers)
    other = os.environ.get("GGML_BACKEND_PATH")
    if other and Path(other).parent != backend.parent:
        raise ValueError(f"GGML_BACKEND_PATH already names {other}, and ggml loads only one back end so; unset it")
    return {"GGML_BACKEND_PATH": str(backend), **_preload_environment(backend)}


def exec_program(command: Sequence[str], source: Path | None) -> NoReturn:
    """The program takes this process over, and so its signals and its exit status."""
    found = shutil.which(command[0])
    if found is None and "=" in command[0]:
        raise ValueError(f"{command[0]} is not a program; set variables before the word headwise")
    if found is None:
        raise ValueError(f"there is no program {command[0]!r} on the PATH or at that path, or it is not executable")
    program, arguments = _inspection.unwrapped(Path(found), command[1:])
    fused = _inspection.fused_attention(program, arguments, os.environ)
    added: Sequence[str] = ()
    # A script may start Ollama, and no other program reads this.
    environment = {"OLLAMA_FLASH_ATTENTION": "1", **os.environ, **fused.environment}
    is_preloaded = source is None and _preload.LIBRARY.is_file()
    environment |= (
        _preload_environment(_preload.library_path()) if is_preloaded else _backend_environment(program, source)
    )
    if reason := _inspection.unreachable_reason(program):
        _say(f"{program} runs without Headwise: {reason}")
        environment = dict(os.environ)
    elif program.name == "ollama" and not {"serve", "start"} & set(arguments[:1]):
        _say("this changes nothing, since Ollama's models run in its server. Only `ollama serve` needs Headwise")
    elif fused.turned_off_by:
        _say(f"idle: fused attention is off, by {fused.turned_off_by}")
    elif not {"-h", "--help", "--version"} & set(arguments[:1]):
        added = fused.arguments
        if changes := [*added, *(f"{name}={value}" for name, value in fused.environment.items())]:
            _say(f"adding {' '.join(changes)}, which turns fused attention on")
        if is_preloaded and _watcher.SETTING not in environment:
            environment |= _watcher.start(f"headwise: {program.name} ended before any call of Headwise: {_NO_CALL}")
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, and so they would be by the program.
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(found, [*command, *added], environment)
