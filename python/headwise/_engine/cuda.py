"""Finds the CUDA library, and says whether it may be used."""

import functools
import os
from pathlib import Path

from .. import _core

_PATH = Path(os.environ.get("HEADWISE_CUDA_LIBRARY") or Path(_core.__file__).with_name("libheadwise_cuda.so"))
_IS_WANTED = os.environ.get("HEADWISE_CUDA", "0") not in ("", "0")


@functools.cache
def _load() -> tuple[str | None, bool]:
    """Why it cannot be used, and whether it is the tests' emulation."""
    if not _PATH.is_file():
        chosen = os.environ.get("HEADWISE_CUDA_LIBRARY")
        return f"there is no file {chosen}" if chosen else "this build has only CPU kernels", False
    if not _IS_WANTED:
        return "the CUDA kernels have never run on a GPU, so they are off unless HEADWISE_CUDA=1", False
    try:
        return None, _core.load_cuda(str(_PATH.resolve()))
    except RuntimeError as error:
        return f"the CUDA kernels cannot be loaded ({error})", False


def is_emulated() -> bool:
    """If so, CPU tensors stand in for a GPU's."""
    return _load()[1]


@functools.cache
def unsupported_reason(device: int) -> str | None:
    if reason := _load()[0]:
        return reason
    fault = _core.cuda_unsupported_reason(device)
    return fault and f"the CUDA kernels cannot run here ({fault})"
