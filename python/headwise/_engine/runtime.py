"""Process-wide settings and counters."""

from .. import _core
from . import hooks
from .scalars import bounded_integer


def set_num_threads(n: int) -> None:
    """Use at most `n` threads in a call. Until this is called, PyTorch tensors follow PyTorch's setting."""
    _core.set_num_threads(bounded_integer("n", n, 1, _core.MAX_THREADS))


def get_num_threads() -> int:
    """What `set_num_threads` set, or else the processors that this process may run on, within its CPU quota."""
    return _core.get_num_threads()


def call_counts() -> dict[str, int]:
    """How many `forward`, `backward` and `weights` passes Headwise's kernels have run in this process."""
    forward, backward, weights = _core.call_counts()
    forward += sum(count() for count in hooks.plugin_calls.values())
    return {"forward": forward, "backward": backward, "weights": weights}
