import importlib.util
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from ._output import require


def execute(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A program and its arguments.")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as for python -m.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Report what attention cost, on stderr.")] = False,
) -> None:
    """Run a Python program with all its PyTorch attention on Headwise."""
    require("torch", "torch")
    name = command[0]
    if not module and not Path(name).exists():
        raise FileNotFoundError(f"there is no script {name}; for a module, pass -m")
    from .._diagnostics.profile import profile as profiled
    from ..torch import enable

    sys.argv[:] = command
    # In place of this command's own folder, what Python would have put first.
    sys.path[: 0 if sys.flags.isolated else 1] = [str(Path.cwd() if module else Path(name).resolve().parent)]
    if module and importlib.util.find_spec(name.partition(".")[0]) is None:
        raise ValueError(f"there is no module {name}")
    enable()
    with profiled(sys.stderr) if profile else nullcontext():
        try:
            if module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
        except Exception as error:  # It is the program's own, and gets Python's traceback and exit status.
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(1)
