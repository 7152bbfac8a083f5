"""The `headwise` command. Exit status 0 is success, 2 is bad input, and 1 is any other failure."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from .. import __version__
from . import (
    _bench,
    _check,
    _compare,
    _demo,
    _exec,
    _export,
    _heads,
    _inspect,
    _llama,
    _onnx,
    _prune,
    _run,
    _study,
    _summary,
    _train,
    _worksheet,
)
from ._output import printable, show_notes

__all__ = ["main"]

#: The options that give a command its input. A second would otherwise take the first one's place without a word.
_INPUTS = {"text", "texts", "target", "clean", "corrupt", "answer", "against", "data", "image", "audio"}


class _PlainFlags:
    """Typer would print `<bool>` after each flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for flag in (x for x in parameters if getattr(x, "is_flag", False)):
            flag.metavar = ""
        return parameters


class _Group(_PlainFlags, TyperGroup):
    pass


class _Command(_PlainFlags, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.name in _INPUTS and not option.multiple and given.count(option) > 1:
                raise ValueError(f"{option.opts[0]} is given {given.count(option)} times, and {self.name} takes one")
        return super().parse_args(ctx, args)


_SPEED_UP = "Speed up your model"
#: The commands under their headings in the help. The first heading also has `exec` and `llama`.
_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    _SPEED_UP: (_compare.compare, _onnx.onnx),
    "Try and test Headwise": (_demo.demo, _check.check, _bench.bench),
    "Look at attention heads, and remove them": (_inspect.inspect, _heads.heads, _heads.patch, _prune.prune),
    "Train a small model from a .neural file": (_summary.summary, _train.train, _run.run, _export.export),
    "Learn how attention works": (_worksheet.worksheet, _study.study),
}
#: For a command that starts a program, whose own options follow its name.
_PASSES_ON = {"allow_interspersed_args": False}

_app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        _app.command(cls=_Command, rich_help_panel=_panel)(_command)
_app.command("exec", cls=_Command, context_settings=_PASSES_ON, rich_help_panel=_SPEED_UP)(_exec.execute)

_llama_app = typer.Typer(
    cls=_Group, no_args_is_help=True, help="Run the attention of Ollama, llama.cpp or whisper.cpp on Headwise."
)
_llama_app.command(cls=_Command, context_settings=_PASSES_ON)(_llama.run)
_llama_app.command(cls=_Command)(_llama.path)
_llama_app.command(cls=_Command)(_llama.build)
_app.add_typer(_llama_app, name="llama", rich_help_panel=_SPEED_UP)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headwise {__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Exact multi-head attention, which makes transformer models faster on a CPU.

    To see what your own model gains, start with: headwise compare MODEL
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_notes()
    try:
        _app(prog_name="headwise")
    except (ValueError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        # A diagnostic begins with its place in the file, as a compiler's does.
        message = str(error) if ": error: " in str(error).partition("\n")[0] else f"error: {error}"
        print(printable(message), file=sys.stderr)
        sys.exit(2)
    except (RuntimeError, OSError, MemoryError) as error:
        print(f"error: {'out of memory' if isinstance(error, MemoryError) else error}", file=sys.stderr)
        sys.exit(1)
