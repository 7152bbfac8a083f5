"""The process-wide switch: Headwise's kernels, registered as the CPU's kernels of PyTorch's own operators.

PyTorch's dispatcher has no lock, so a kernel cannot be removed while another thread may be entering it. The kernels are
therefore registered once, and while the switch is off they pass each call on to PyTorch's.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..._engine.fallback import report_fallback
from .. import _compat
from . import _attention, _layer, _ragged, _state

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []


def _register() -> None:
    if _compat.UNSUPPORTED:
        report_fallback(_compat.UNSUPPORTED)
        return
    with _lock:
        if _libraries:
            return
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for part in (_attention, _layer, _ragged):
                part.register(library)
        _libraries.append(library)


def enable() -> None:
    """Run every CPU call of PyTorch's attention in this process on Headwise, whoever makes it."""
    _register()
    _state.request(True)


def disable() -> None:
    """Run those calls on PyTorch's own kernels again."""
    _state.request(False)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for the length of a `with` block. Blocks may nest and overlap, in any threads and tasks."""
    _register()
    with _state.block():
        yield
