"""Process-wide settings and counters."""

from .. import _core
from . import hooks
from .scalars import as_integer


def set_num_threads(n: int) -> None:
    """Use at most `n` threads in a call. Until this is called, PyTorch tensors follow PyTorch's setting."""
    count = as_integer("n", n)
    if not 1 <= count <= _core.MAX_THREADS:
        raise ValueError(f"n is {count}; expected 1 to {_core.MAX_THREADS} threads")
    _core.set_num_threads(count)


def get_num_threads() -> int:
    """What `set_num_threads` set, or else the processors that this process may run on, within its CPU quota."""
    return _core.get_num_threads()


def call_counts() -> dict[str, int]:
    """How many `forward`, `backward` and `weights` passes Headwise's kernels have run in this process."""
    forward, backward, weights = _core.call_counts()
    forward += sum(count() for count in hooks.plugin_calls.values())
    return {"forward": forward, "backward": backward, "weights": weights}
