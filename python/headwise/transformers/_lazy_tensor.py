"""Tensors that Headwise reads in a better form, and that are built only if something else touches them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """So a model that edits one, or does some attention of its own, still gets what it expects."""

    _compact: Any
    _build: Callable[[], Tensor]
    _dense: Tensor | None

    def __new__(
        cls, compact: Any, build: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "LazyTensor":
        lazy: LazyTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy._compact, lazy._build, lazy._dense = compact, build, None
        return lazy

    @property
    def compact(self) -> Any:
        """None once the dense tensor exists, which may have been changed in place."""
        return self._compact if self._dense is None else None

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = self._build().contiguous()
        return self._dense

    def detach(self) -> Tensor:
        """Reentrant checkpointing detaches a layer's arguments, and the second run must be like the first."""
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype})"


class Blocks(NamedTuple):
    """The compact form of a quantized cache's keys or values."""

    data: Tensor
    kind: str


def as_stored(x: Tensor) -> tuple[Tensor, str | None]:
    """Keys or values as a call takes them, and their kind."""
    return (x.compact or (x.dense(), None)) if isinstance(x, LazyTensor) else (x, None)
