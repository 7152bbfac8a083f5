"""The way back to PyTorch's kernels."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ..._engine.fallback import report_fallback, unknown_reason
from . import _state

Result = TypeVar("Result")

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_is_bypassed: ContextVar[bool] = ContextVar("headwise.bypass", default=False)
is_bypassed = _is_bypassed.get


@contextmanager
def bypassed() -> Iterator[None]:
    """PyTorch's operators call one another, and none of them may come back to Headwise."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def declined(reason: str, stock: Callable[[], Result]) -> Result:
    """The fallback is reported afterwards, so that a wrong call raises PyTorch's error and nothing else."""
    start = time.perf_counter()
    with bypassed():
        result = stock()
    report_fallback(reason, time.perf_counter() - start)
    return result


def replace_kernel(library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets, before the operator's arguments, a function that runs the call on PyTorch's own kernel."""
    original = torch.library.get_kernel(name, key)
    known = inspect.signature(kernel).parameters.keys()

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        def stock() -> Any:
            return original.call_boxed(keys, *args, **kwargs)

        if not _state.is_on() or is_bypassed():
            return stock()
        reason = unknown_reason(kwargs.keys() - known)
        return declined(reason, stock) if reason else kernel(stock, *args, **kwargs)

    library.impl(name, run, key, with_keyset=True)
