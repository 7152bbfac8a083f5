"""Finds the activation checkpoints around a call. Each runs its function again in the backward pass."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple


class Checkpoint(NamedTuple):
    """`state` holds the function to repeat as its `attribute`. That is None for any other autograd function."""

    state: Any
    attribute: str | None


def frames() -> Iterator[FrameType]:
    """This thread's, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _compat_for(frame: FrameType) -> Any:
    """`torch/_compat.py`, if the frame is one of PyTorch's checkpoint. No other frame makes a capture import it."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    from ..torch import _compat

    return _compat


def _node(frame: FrameType, method: str) -> Any:
    """The autograd node, if the frame is this method of a `torch.autograd.Function`."""
    if frame.f_code.co_name != method or "torch" not in sys.modules or frame.f_code.co_varnames[:1] in ((), ("self",)):
        return None
    first = frame.f_locals.get(frame.f_code.co_varnames[0])
    return first if isinstance(first, sys.modules["torch"].autograd.function.BackwardCFunction) else None


def open_checkpoints(must_be_found: bool = False) -> list[Checkpoint]:
    """Those whose first run this thread is in. With `must_be_found`, it is an error if PyTorch may hide one."""
    found = []
    for frame in frames():
        if (node := _node(frame, "forward")) is not None:
            found.append(Checkpoint(node, "run_function" if hasattr(node, "run_function") else None))
        elif compat := _compat_for(frame):
            if not (reason := compat.CHECKPOINTS.unsupported_reason()):
                found += [Checkpoint(state, compat.RECOMPUTE) for state in compat.checkpoint_states(frame)]
            elif must_be_found:
                raise RuntimeError(reason)
    return found


def repeat_depth() -> int:
    """How many checkpoints' second runs this thread is in."""
    return sum(
        hasattr(_node(frame, "backward"), "run_function")
        or bool((compat := _compat_for(frame)) and compat.is_recomputing(frame))
        for frame in frames()
    )


def refusal_unless(is_open: Callable[[], bool]) -> Callable[..., None]:
    """A hook for the node of an autograd function that may repeat its forward pass in a way of its own."""

    def check(*_: Any) -> None:
        if not is_open():
            raise RuntimeError(
                "capture changed heads inside a custom autograd function, such as a checkpoint, whose backward pass "
                "would run without that change; call backward() inside the capture's block"
            )

    return check
