"""Whether Headwise helps a program, and by how much."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TextIO

from ..._engine import hooks
from .report import Profile


@contextmanager
def profile(file: TextIO | None = None) -> Iterator[Profile]:
    """Runs a block with the installed hosts' switches on, and then prints what its attention cost, to `file` or stdout.

    The report has attention's share of the time, each shape with its calls and its speed against PyTorch, what fell
    back and why, and the share of padding. The result holds the same figures once the block has ended.
    """
    from .tally import Tally

    found, tally = Profile(), Tally()
    with ExitStack() as switches:
        if find_spec("torch"):
            from ... import torch

            switches.enter_context(torch.enabled())
        if has_sessions := find_spec("onnxruntime") and find_spec("onnx_ir"):
            from ...onnxruntime import _library, _switch

            switches.enter_context(_switch.enabled())
            switches.callback(_library.observe_calls)
        hooks.profiles.append(tally)
        if has_sessions:
            _library.observe_calls()
        start, is_interrupted = time.perf_counter(), False
        try:
            yield found
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            seconds = time.perf_counter() - start
            hooks.profiles.remove(tally)
            tally.fill(found, seconds, compares=not is_interrupted)
            print(found, file=file or sys.stdout)
