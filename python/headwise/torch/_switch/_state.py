"""Whether the switch is on: now, and for a call that activation checkpointing repeats."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from .. import _compat

_lock = threading.RLock()
#: The last request of each open block, and under None that of the code outside any block. The latest one counts.
_requests: dict[object, bool] = {None: False}
#: The blocks that this thread or task has entered, from the outermost on. Some may have ended.
_entered: ContextVar[tuple[object, ...]] = ContextVar("headwise.blocks", default=())
_is_on = False


def _settle() -> None:
    global _is_on
    _is_on = next(reversed(_requests.values()))


def _open_blocks() -> list[object]:
    return [owner for owner in _entered.get() if owner in _requests]


def request(on: bool) -> None:
    """Inside a block, the request ends with that block."""
    with _lock:
        owner = [None, *_open_blocks()][-1]
        del _requests[owner]
        _requests[owner] = on
        _settle()


@contextmanager
def block() -> Iterator[None]:
    owner = object()
    with _lock:
        # It is never reset, since a generator may end its block in another context than it began it in.
        _entered.set((*_open_blocks(), owner))
        _requests[owner] = True
        _settle()
    try:
        yield
    finally:
        with _lock:
            del _requests[owner]
            _settle()


def is_on() -> bool:
    return _is_on


class _History(threading.local):
    def __init__(self) -> None:
        #: Each change that this thread's calls met, with the number of autograd's next node at that time.
        self.changes: deque[tuple[int, bool]] = deque(maxlen=4096)


_history = _History()
_last_forward_was_on = False


def is_on_for_call() -> bool:
    """A call that a backward pass makes is served as the forward pass was.

    Checkpointing repeats the forward pass there. On other kernels it would save other tensors, which is an error, or
    drop other weights, which gives wrong gradients.
    """
    global _last_forward_was_on
    changes, number = _history.changes, _compat.running_node_number()
    if number is not None:
        return next((on for first, on in reversed(changes) if first <= number), _last_forward_was_on)
    on = _last_forward_was_on = _is_on
    if not changes or changes[-1][1] != on:
        # A reentrant checkpoint makes its node first, and then runs the call without gradients.
        changes.append((_compat.next_node_number() - (not torch.is_grad_enabled()), on))
    return on
