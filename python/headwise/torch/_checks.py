"""The engine's own checks of a call, for tensors that it cannot read."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _core
from .._engine.options import TABLE, Options, arrays_of
from . import _compat

_NUMPY_TYPES = {getattr(torch, name): name for name in ("float32", "float64", "float16", "bool", "int32", "int64")}
_NUMPY_TYPES[torch.bfloat16] = "uint16"  # The extension reads that as bfloat16.


def _stand_in(name: str, dtype: torch.dtype, shape: tuple[int, ...], kind: str | None = None) -> Any:
    """An array of this type and shape that takes no memory."""
    if kind is not None:
        return np.broadcast_to(np.zeros(shape[-1], np.uint8), shape)
    if dtype not in _NUMPY_TYPES:
        raise TypeError(f"{name} has the unsupported type {dtype}")
    return np.broadcast_to(np.zeros((), _NUMPY_TYPES[dtype]), shape)


def _check(q: Any, k: Any, v: Any, options: Options, rows: list[int] | None = None) -> None:
    """Each array is a type and a shape, or a tensor on the CPU whose values are checked too."""
    named = (("q", q, None), ("k", k, options.key_kind), ("v", v, options.value_kind))
    inputs = [None if x is None else _stand_in(name, x[0], x[1], kind) for name, x, kind in named]
    arrays = {
        name: _stand_in(TABLE[name].keyword, *x) for name, x in arrays_of(options).items() if isinstance(x, tuple)
    }
    _core.Call(inputs[0], inputs[1], inputs[2], options._replace(**arrays), rows)


_check_shapes = functools.lru_cache(64)(_check)  # A model's layers all make the same call.


def _read(name: str, integers: Tensor) -> Any:
    """Through a list, which works on any device and under a transform."""
    like = _stand_in(name, integers.dtype, ())
    return np.array(integers.tolist(), like.dtype).reshape(integers.shape)


def assert_values(q: Tensor, options: Options, rows: Tensor | None) -> None:
    """Values cannot be read without waiting, so the device checks them, as it does PyTorch's own indices."""
    if rows is not None:
        _compat.assert_async(((rows >= 0) & (rows < q.shape[-2])).all(), "rows holds an index past the queries")
    if options.segments is not None:
        ids = options.segments
        _compat.assert_async((ids[..., 1:] >= ids[..., :-1]).all(), "segments has a row that decreases")


def check_call(q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None) -> None:
    """Raises what the engine would, as far as that can be known without waiting for a device or fixing a size."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        positions = (options.left, options.right, options.segments, options.alibi)
        uses_positions = options.causal or any(x is not None for x in positions)
        is_placed = options.offset is not None or options.offsets is not None or options.query_starts is not None
        if uses_positions and not is_placed and q.shape[-2] != k.shape[-2]:
            raise ValueError("an offset is needed when the numbers of queries and keys differ: 0, or keys - queries")
        return
    inputs = [None if x is None else (x.dtype, x.shape) for x in (q, k, v)]
    arrays = arrays_of(options)
    outlined = options._replace(seed=0, **{name: (x.dtype, x.shape) for name, x in arrays.items()})  # type: ignore[arg-type]
    integers = {name: x for name, x in arrays.items() if TABLE[name].kind == "integers"}
    has_values = rows is not None or bool(integers)
    can_read = not _compat.is_traced()
    is_ragged = options.query_starts is not None  # The composite path waits for its starts anyway.
    if is_ragged or (has_values and can_read and q.is_cpu):
        integers = {name: _read(name, x) for name, x in integers.items()}
        _check(inputs[0], inputs[1], inputs[2], outlined._replace(**integers), None if rows is None else rows.tolist())
        return
    _check_shapes(*inputs, outlined)
    if not (has_values and can_read):
        return
    assert_values(q, options, rows)
    if options.key_lengths is not None:
        lengths = options.key_lengths
        _compat.assert_async(((lengths >= 0) & (lengths <= k.shape[-2])).all(), "key_lengths is outside 0 to the keys")
