import importlib.util
import re
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from .._io.log import log
from ._output import require


def _switch_on(unpad: bool) -> None:
    """Each host that is installed."""
    has_torch, has_sessions, can_rewrite = map(importlib.util.find_spec, ("torch", "onnxruntime", "onnx_ir"))
    if unpad or (has_sessions and not has_torch):
        require("onnxruntime", "onnxruntime", "onnx_ir")
    elif not has_sessions:
        require("torch", "torch")
    if has_torch:
        from .. import torch

        torch.enable()
    if has_sessions and can_rewrite:
        from .. import onnxruntime

        onnxruntime.enable(unpad)
    elif has_sessions:
        log.info("ONNX Runtime is left as it is, without Headwise's extra [onnxruntime]")


def execute(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="A Python file and its arguments.")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as for python -m.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="At the end, print to stderr how long attention took.")
    ] = False,
    unpad: Annotated[bool, typer.Option("--unpad", help="Make ONNX Runtime sessions skip padding tokens.")] = False,
) -> None:
    """Run a Python program, unchanged, with its PyTorch and ONNX Runtime attention on Headwise."""
    name = command[0]
    if not module and re.fullmatch(r"python[\d.]*(\.exe)?", Path(name).name) and not Path(name, "__main__.py").exists():
        raise ValueError(f"leave out {name}; headwise exec takes its place, as in: headwise exec train.py")
    if not module and not Path(name).exists():
        raise FileNotFoundError(f"there is no script {name}; for a module, pass -m")
    from .._diagnostics.profile import profile as profiled

    _switch_on(unpad)
    sys.argv[:] = command
    # In place of this command's own folder, what Python would have put first.
    sys.path[: 0 if sys.flags.isolated else 1] = [str(Path.cwd() if module else Path(name).resolve().parent)]
    if module and importlib.util.find_spec(name.partition(".")[0]) is None:
        raise ValueError(f"there is no module {name}")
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
