from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, help="Run llama.cpp's attention on Headwise.")

_Source = Annotated[Path | None, typer.Option(help="The llama.cpp tree that your programs were built from.")]


@app.command()
def build(source: _Source = None) -> None:
    """Compile the ggml back end and print its path. With no --source, it is for the installed llama-cpp-python."""
    from ..llama_cpp import _headers
    from ..llama_cpp._build import build_backend

    headers = _headers.of_python_package() if source is None else _headers.of_tree(source)
    backend = build_backend(headers)
    headers.remember()
    print(backend)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="A llama.cpp program and its arguments.")], source: _Source = None
) -> None:
    """Run a llama.cpp program with the back end, such as: headwise llama run -- llama-server -m model.gguf"""
    from ..llama_cpp._programs import become

    become(command, source)
