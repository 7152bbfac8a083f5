"""What the commands share."""

import importlib.util
import json
import shutil
import sys
from typing import Any

from rich.console import Console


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
