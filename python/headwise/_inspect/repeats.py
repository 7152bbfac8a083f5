"""Finds the activation checkpoints around a call. Each runs its function again in the backward pass."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

_TORCH = "torch.utils.checkpoint"


class Checkpoint(NamedTuple):
    """`keeper` holds the function to repeat as its `attribute`. That is None for any other autograd function."""

    keeper: Any
    attribute: str | None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe() if "torch" in sys.modules else None
    while frame is not None:
        yield frame
        frame = frame.f_back


def _node(frame: FrameType, method: str) -> Any:
    """The autograd node, if the frame is this method of a `torch.autograd.Function`."""
    if frame.f_code.co_name != method or frame.f_code.co_varnames[:1] in ((), ("self",)):
        return None
    first = frame.f_locals.get(frame.f_code.co_varnames[0])
    return first if isinstance(first, sys.modules["torch"].autograd.function.BackwardCFunction) else None


def open_checkpoints() -> list[Checkpoint]:
    """Those whose first run this thread is in."""
    found = []
    for frame in _frames():
        if (node := _node(frame, "forward")) is not None:
            found.append(Checkpoint(node, "run_function" if hasattr(node, "run_function") else None))
        elif frame.f_globals.get("__name__") == _TORCH:
            # Without reentry, the state lies in a generator that waits for the first run to end.
            for waiting in (x.gi_frame for x in frame.f_locals.values() if inspect.isgenerator(x) and x.gi_frame):
                keepers = (x for x in waiting.f_locals.values() if type(x).__name__ == "_CheckpointFrame")
                found += [Checkpoint(x, "recompute_fn") for x in keepers]
    return found


def repeat_depth() -> int:
    """How many checkpoints' second runs this thread is in."""
    return sum(
        hasattr(_node(frame, "backward"), "run_function")
        or (frame.f_code.co_name == "unpack_hook" and frame.f_globals.get("__name__") == _TORCH)
        for frame in _frames()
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
