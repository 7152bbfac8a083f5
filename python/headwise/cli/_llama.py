from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    no_args_is_help=True, help="Run the attention of Ollama, llama.cpp and other ggml programs on Headwise."
)

_Source = Annotated[
    Path | None, typer.Option(help="Compile a back end for this llama.cpp tree, which your programs were built from.")
]


@app.command()
def build(source: _Source = None) -> None:
    """Compile the ggml back end, for what preloading cannot reach, and print its path.

    With no --source, it is for the installed llama-cpp-python.
    """
    from ..llama_cpp import _headers
    from ..llama_cpp._build import build_backend

    headers = _headers.of_python_package() if source is None else _headers.of_tree(source)
    backend = build_backend(headers)
    headers.remember()
    print(backend)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="A program that uses ggml, and its arguments.")],
    source: _Source = None,
) -> None:
    """Run a program with Headwise's attention, such as: headwise llama run -- ollama serve"""
    from ..llama_cpp._programs import exec_program

    exec_program(command, source)


@app.command()
def path() -> None:
    """Print the path of the library to put in LD_PRELOAD."""
    from ..llama_cpp._preload import library_path

    print(library_path())
