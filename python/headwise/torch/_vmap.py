"""`torch.vmap` rules: the mapped axis becomes one more leading dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from . import _ops

# The axes that follow the batch in each tensor argument, as in the operators' schemas. None for no batch at all.
_INNER_AXES = (3, 3, 3, None, 3, 3, 0, 0, 1, 1, 1, None)
_UPSTREAM_INNER_AXES = (3, 3, 3, 2)
_DROPOUT = _ops.SHARED_ARGUMENTS - 1

Results = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def _example(argument: Any, axis: Any) -> Any:
    """A tensor with one sample's shape."""
    if not isinstance(axis, int):
        return argument
    return argument.new_empty(argument.shape[:axis] + argument.shape[axis + 1 :], device="meta")


def _one_by_one(operator: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> Results:
    results = [
        operator(
            *(x.select(axis, index) if isinstance(axis, int) else x for x, axis in zip(arguments, axes, strict=True))
        )
        for index in range(size)
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0,) * len(results[0])


def _fold(size: int, axes: Sequence[Any], arguments: Sequence[Any], expanded: Sequence[int]) -> list[Any] | None:
    """The arguments of one call for all samples, in which those at `expanded` have every sample's own copy."""
    batch_rank = max(0, *(_example(arguments[i], axes[i]).dim() - 3 for i in range(3) if arguments[i] is not None))
    # The dropout pattern depends on the batch index, so each sample must keep the indices of an unmapped call.
    if arguments[_DROPOUT] > 0 or axes[3] is not None or batch_rank + 4 > _core.MAX_RANK:
        return None
    inner_axes = dict(enumerate(_INNER_AXES)) | dict(enumerate(_UPSTREAM_INNER_AXES, _ops.SHARED_ARGUMENTS))
    folded = list(arguments)
    folded[_ops.TENSOR_ARGUMENTS - 1] = None
    for index, (argument, axis) in enumerate(zip(arguments, axes, strict=True)):
        inner = inner_axes.get(index)
        if not isinstance(argument, Tensor) or inner is None or (axis is None and index not in expanded):
            continue
        stacked = argument.expand(size, *argument.shape) if axis is None else argument.movedim(axis, 0)
        while stacked.dim() < 1 + batch_rank + inner:
            stacked = stacked.unsqueeze(1)
        while stacked.dim() > 1 + batch_rank + inner and stacked.shape[1] == 1:
            stacked = stacked.squeeze(1)
        folded[index] = stacked
    return folded


def _map_forward(info: Any, axes: Sequence[Any], *arguments: Any) -> Results:
    folded = _fold(info.batch_size, axes, arguments, expanded=[0])
    if folded is None:
        return _one_by_one(_ops.attention, info.batch_size, axes, arguments)
    has_heads = any(x is not None and _example(x, axis).dim() > 2 for x, axis in zip(arguments[:3], axes, strict=False))
    present = (True, *arguments[_ops.SHARED_ARGUMENTS :])
    results = zip(_ops.attention(*folded), present, strict=True)
    return tuple(x.squeeze(1) if kept and not has_heads else x for x, kept in results), tuple(
        0 if kept else None for kept in present
    )


def _map_backward(info: Any, axes: Sequence[Any], *arguments: Any) -> Results:
    upstream = range(_ops.SHARED_ARGUMENTS, _ops.SHARED_ARGUMENTS + len(_UPSTREAM_INNER_AXES))
    wanted = [index for index, kept in zip(_ops.DIFFERENTIABLE, arguments[-1], strict=True) if kept]
    folded = _fold(info.batch_size, axes, arguments, expanded=[0, *wanted, *upstream])
    if folded is None:
        return _one_by_one(_ops.attention_backward, info.batch_size, axes, arguments)
    gradients = [
        gradient.reshape(info.batch_size, *_example(arguments[index], axes[index]).shape)
        if index in wanted
        else gradient
        for index, gradient in zip(_ops.DIFFERENTIABLE, _ops.attention_backward(*folded), strict=True)
    ]
    return tuple(gradients), tuple(0 if index in wanted else None for index in _ops.DIFFERENTIABLE)


def register() -> None:
    torch.library.register_vmap(_ops.attention, _map_forward, lib=_ops._library)
    torch.library.register_vmap(_ops.attention_backward, _map_backward, lib=_ops._library)
