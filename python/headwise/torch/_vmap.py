"""`torch.vmap` rules: the mapped axis becomes one more leading dimension."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._engine.options import ARRAYS, TABLE
from . import _ops

#: How many axes follow the batch, in each tensor argument that has one.
_INNER_AXES = (
    dict.fromkeys(("q", "k", "v", *_ops.UPSTREAM), 3)
    | {"lse_gradient": 2}
    | {name: len(TABLE[name].axes) for name in ARRAYS}
)

Results = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def _example(argument: Any, axis: Any) -> Any:
    """A tensor with one sample's shape."""
    if not isinstance(axis, int):
        return argument
    return argument.new_empty(argument.shape[:axis] + argument.shape[axis + 1 :], device="meta")


def _one_by_one(operator: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> Results:
    """A call for each sample, where they cannot be folded into one."""
    results = [
        operator(
            *(x.select(axis, index) if isinstance(axis, int) else x for x, axis in zip(arguments, axes, strict=True))
        )
        for index in range(size)
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0,) * len(results[0])


def _fold(
    size: int, axes: Mapping[str, Any], named: Mapping[str, Any], expanded: Sequence[str]
) -> dict[str, Any] | None:
    """The arguments of one call for all samples, in which those of `expanded` have every sample's own copy."""
    batch_rank = max(0, *(_example(named[name], axes[name]).dim() - 3 for name in "qkv" if named[name] is not None))
    # The dropout pattern depends on the batch index, so each sample must keep the indices of an unmapped call.
    if named["dropout"] > 0 or axes["rows"] is not None or batch_rank + 4 > _core.MAX_RANK:
        return None
    if named["query_starts"] is not None:
        return None
    folded = {**named, "seed": None}
    for name, axis in axes.items():
        argument, inner = named[name], _INNER_AXES.get(name)
        if not isinstance(argument, Tensor) or inner is None or (axis is None and name not in expanded):
            continue
        stacked = argument.expand(size, *argument.shape) if axis is None else argument.movedim(axis, 0)
        while stacked.dim() < 1 + batch_rank + inner:
            stacked = stacked.unsqueeze(1)
        while stacked.dim() > 1 + batch_rank + inner and stacked.shape[1] == 1:
            stacked = stacked.squeeze(1)
        folded[name] = stacked
    return folded


def _map_forward(info: Any, in_axes: Sequence[Any], *arguments: Any) -> Results:
    named, axes = _ops.bind(_ops.FORWARD, arguments), dict(zip(_ops.FORWARD, in_axes, strict=False))
    folded = _fold(info.batch_size, axes, named, expanded=["q"])
    if folded is None:
        return _one_by_one(_ops.attention, info.batch_size, in_axes, arguments)
    has_heads = any(named[name] is not None and _example(named[name], axes[name]).dim() > 2 for name in "qkv")
    present = (True, named["want_lse"], named["want_statistics"])
    results = zip(_ops.attention(*(folded[name] for name in _ops.FORWARD)), present, strict=True)
    outputs = tuple(x.squeeze(1) if kept and not has_heads else x for x, kept in results)
    return outputs, tuple(0 if kept else None for kept in present)


def _map_backward(info: Any, in_axes: Sequence[Any], *arguments: Any) -> Results:
    named, axes = _ops.bind(_ops.BACKWARD, arguments), dict(zip(_ops.BACKWARD, in_axes, strict=False))
    wanted = [name for name, kept in zip(_ops.GRADIENTS, named["wanted"], strict=True) if kept]
    folded = _fold(info.batch_size, axes, named, expanded=["q", *wanted, *_ops.UPSTREAM])
    if folded is None:
        return _one_by_one(_ops.attention_backward, info.batch_size, in_axes, arguments)
    results = _ops.attention_backward(*(folded[name] for name in _ops.BACKWARD))
    gradients = [
        gradient.reshape(info.batch_size, *_example(named[name], axes[name]).shape) if name in wanted else gradient
        for name, gradient in zip(_ops.GRADIENTS, results, strict=True)
    ]
    return tuple(gradients), tuple(0 if name in wanted else None for name in _ops.GRADIENTS)


def register() -> None:
    torch.library.register_vmap(_ops.attention, _map_forward, lib=_ops.library)
    torch.library.register_vmap(_ops.attention_backward, _map_backward, lib=_ops.library)
