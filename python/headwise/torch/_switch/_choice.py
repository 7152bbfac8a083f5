"""Which calls stay with PyTorch, and the way back to its kernels."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._engine.fallback import is_strict, report_fallback
from .. import _device, _tensors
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


def reason_to_decline(q: Tensor, k: Tensor, v: Tensor, is_trained: bool, is_fused: bool = True) -> str | None:
    """`is_fused` says that PyTorch has a fused kernel for the call. Its other path is always slower."""
    if reason := _tensors.beyond_limits(q, v) or _device.lack_of_kernels(q):
        return reason
    reason = _slower(q, k, is_trained) if is_fused else None
    return None if reason is None or is_strict() else f"PyTorch is faster {reason}"


def _slower(q: Tensor, k: Tensor, is_trained: bool) -> str | None:
    """docs/speed.md has the measurements. A tiny call is not worth handing back, which costs more than it loses."""
    queries, size = q.shape[-2:]
    if q.dtype.itemsize == 2:
        return None
    if q.dim() > 2 and q.shape[-3] != k.shape[-3] and queries < 32:  # It reads shared keys again for each head.
        return None
    return "on heads of size 384 and more" if size >= 384 and (is_trained or queries >= 32) else None


def declined(reason: str, stock: Callable[[], Result]) -> Result:
    """The fallback is reported afterwards, so that a wrong call raises PyTorch's error and nothing else."""
    start = time.perf_counter()
    with bypassed():
        result = stock()
    report_fallback(reason, time.perf_counter() - start)
    return result


def replace_kernel(library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets, before the operator's arguments, a function that runs the call on PyTorch's own kernel."""
    original = torch.library.get_kernel(f"aten::{name}", key)

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        def stock() -> Any:
            return original.call_boxed(keys, *args, **kwargs)

        return kernel(stock, *args, **kwargs) if _state.is_on() and not is_bypassed() else stock()

    library.impl(name, run, key, with_keyset=True)
