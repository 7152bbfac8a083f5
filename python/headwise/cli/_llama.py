from pathlib import Path
from typing import Annotated

import typer

_Source = Annotated[
    Path | None, typer.Option(help="The source folder of your llama.cpp. Headwise compiles a ggml back end for it.")
]


def build(source: _Source = None) -> None:
    """Compile Headwise as a ggml back end, and print its path. You need it only where LD_PRELOAD does not work.

    Without --source, it is compiled for the installed llama-cpp-python.
    """
    from ..llama_cpp import _headers
    from ..llama_cpp._build import build_backend

    headers = _headers.of_python_package() if source is None else _headers.of_tree(source)
    backend = build_backend(headers)
    headers.remember()
    print(backend)


def run(
    command: Annotated[list[str], typer.Argument(help="A program such as ollama or llama-server, and its arguments.")],
    source: _Source = None,
) -> None:
    """Run a program with Headwise's attention, such as: headwise llama run -- ollama serve"""
    from ..llama_cpp._programs import exec_program

    exec_program(command, source)


def path() -> None:
    """Print the path of the library to put in LD_PRELOAD, for a service or a container."""
    from ..llama_cpp._preload import library_path

    print(library_path())
