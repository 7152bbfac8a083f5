"""What the commands share."""

import importlib.util
import json
import logging
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .._io.files import FIGURE_SUFFIXES, check_writable
from .._io.log import log

Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Overwrite files that the command names by itself, even if you wrote or changed them."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def console(stderr: bool = False) -> Console:
    """Users' text is never read as markup, and a pipe gets tables at their full width."""
    stream = sys.stderr if stderr else sys.stdout
    width = shutil.get_terminal_size().columns if stream.isatty() else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def require(extra: str, *packages: str) -> None:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if missing:
        raise RuntimeError(f"this needs {' and '.join(missing)}; install Headwise with its extra [{extra}]")


def printable(text: str) -> str:
    """Control characters in users' files must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def announce(step: str) -> None:
    """For steps that are timed, which a spinner's thread would disturb."""
    console(stderr=True).print(printable(step), style="dim")


def check_figure_path(path: Path, *inputs: Path | None) -> None:
    check_writable(path, *inputs)
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise ValueError(f"--plot is {path}; expected a .png, .svg or .pdf file")


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM would otherwise end the process at once, and leave its drafts and its child processes behind."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        severity = "note: " if record.levelno == logging.INFO else "warning: "
        prefix = "" if hasattr(record, "is_diagnostic") else severity
        print(printable(prefix + record.getMessage()), file=sys.stderr)


def show_notes() -> None:
    """Prints what the library logs."""
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)


@contextmanager
def progress_bar(description: str = "") -> Iterator[Callable[..., None]]:
    """Gives `advance(done, total)`, which also takes another description for work that has stages.

    A terminal gets a bar, and a log a line now and then.
    """
    is_terminal = sys.stderr.isatty()
    interval = 0.1 if is_terminal else 10.0
    due = time.monotonic() + interval
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    # It is drawn by the working thread: one of its own would take a core from the work.
    bar = Progress(
        *columns, console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
    )
    task = bar.add_task("")

    def advance(done: int, total: int, description: str = description) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due = time.monotonic() + interval
        if is_terminal:
            bar.update(task, completed=done, total=total, description=description, refresh=True)
        else:
            print(f"{description}: {done / total:.0%}", file=sys.stderr, flush=True)

    with bar if is_terminal else nullcontext():
        yield advance
