"""What the packages above fill in, so that the engine imports none of them."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from .. import _core


class Framework(Protocol):
    """What differs between NumPy and PyTorch. Each is a module with these functions."""

    def as_array(self, name: str, value: Any, like: Any) -> Any:
        """`value` as this kind of array, with integers widened to what the engine reads."""

    def is_scalar(self, value: Any) -> bool:
        """Whether `value` is a plain or symbolic integer."""

    def as_seed(self, seed: Any, like: Any) -> Any:
        """A checked seed, or a fresh one for None."""

    def attend(self, q: Any, k: Any, v: Any, options: Any, want_lse: bool, rows: Any = None) -> tuple[Any, Any]:
        """The output, or the weights if `v` is None, and the log-sum-exp if wanted."""

    def check_input(self, name: str, array: Any, kind: str | None = None) -> Any:
        """An input in the form that the extension reads. With a `kind`, it is quantized bytes."""

    def quantize(self, x: Any, kind: str) -> Any:
        """The bytes of numbers whose last size is a multiple of a block's."""

    def dequantize(self, data: Any, kind: str) -> Any:
        """In float32."""

    def empty(self, shape: Sequence[int], like: Any) -> Any: ...

    def run_layer(self, call: Any, cache: Any, return_weights: bool) -> Any:
        """A call of `headwise.MultiHeadAttention`, with gradients if its inputs ask for them."""


class Observer(Protocol):
    """`capture`, as the calls under it see it."""

    def watches_caller(self) -> bool:
        """Whether the model that is running is one that is captured."""

    def changes_heads(self, by_replacing: bool = False) -> bool: ...

    def attend(
        self, attend: Callable[..., Any], q: Any, k: Any, v: Any, options: Any, want_lse: bool
    ) -> tuple[Any, Any]:
        """Runs `attend`, records it, and changes heads."""

    def layer_hook(self, layer: Hashable, options: Any, has_gradients: bool) -> Callable[..., Any]:
        """A function that gets copies of q, k, v and the heads' output, and the offset. It returns the new output."""

    def record_model(self, model: _core.Model, given: Any) -> _core.Model:
        """Returns the model to run in its place."""


class Profile(Protocol):
    """`profile`, as the calls under it see it."""

    def timed(self, call: Any, q: Any, k: Any, v: Any, options: Any) -> Any:
        """A stand-in for a `_core.Call`, which times its passes."""

    def note_session_call(self, call: Any) -> None:
        """One that ONNX Runtime made, as the plug-in recorded it."""

    def note_fallback(self, reason: str, seconds: float = 0.0) -> None: ...


#: Imports the adapter for PyTorch's tensors. `headwise/__init__.py` sets it.
load_torch: Callable[[], Framework]
#: By path, what counts the forward passes of each plug-in that is loaded. They run on the C library's engine.
plugin_calls: dict[Path | None, Callable[[], int]] = {}
#: Those in force. They count the calls of every thread.
profiles: list[Profile] = []
#: Those of every thread. Calls look here first: it costs less, and a compiler can trace it.
observers: list[Observer] = []
observer: ContextVar[Observer | None] = ContextVar("headwise.capture", default=None)


def is_observed() -> bool:
    """Whether a capture will record a call that is made here."""
    return bool(observers) and (innermost := observer.get()) is not None and innermost.watches_caller()
