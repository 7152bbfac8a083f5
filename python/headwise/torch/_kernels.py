"""Runs the engine on plain tensors: allocates the results and passes pointers.

Where there is no kernel, the composite route's operations stand in for one, so that a call keeps linear memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _core
from .._engine import hooks
from .._engine.fallback import report_fallback
from .._engine.options import DIFFERENTIABLE, Options
from . import _compat, _device
from ._checks import check_call
from ._routes import composite


def statistics_type(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def statistics_of(lse: Tensor) -> Tensor:
    """A maximum of lse with a sum of 1 is the same softmax."""
    return torch.stack([lse, lse.isneginf().logical_not()], -1)


def empty_in_layout_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Its leading axes lie in memory in the order of `like`'s, so that a transposed view transposes back for free."""
    rank = like.dim()
    if tuple(shape) == like.shape and like.stride()[-1:] == (1,):
        return torch.empty_like(like)  # The very strides of PyTorch's fused kernel.
    if len(shape) != rank or like.is_contiguous():
        return like.new_empty(shape)
    strides = like.stride()
    order: list[int] = []
    for axis in range(rank - 1):
        place = len(order)
        while place > 0 and 0 < strides[order[place - 1]] < strides[axis]:
            place -= 1
        order.insert(place, axis)
    return torch.empty_permuted(shape, [*order, rank - 1], dtype=like.dtype, device=like.device)


def empty_results(
    q: Tensor, v: Tensor | None, shape: Sequence[int], want_lse: bool, want_statistics: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the log-sum-exp and the statistics, which are each row's maximum and sum."""
    return (
        q.new_empty(shape) if v is None else empty_in_layout_of(q, shape),
        q.new_empty(shape[:-1], dtype=statistics_type(q)) if want_lse else None,
        q.new_empty((*shape[:-1], 2), dtype=statistics_type(q)) if want_statistics else None,
    )


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    options: Options,
    rows: Tensor | None,
    block: tuple[int, int, int] = (0, 0, 0),
) -> _core.Call | _device.Call:
    """`block` counts the queries before, the keys before and the keys after these, in a longer sequence."""
    if _device.is_on_device(q):
        return _device.Call(q, k, v, options, rows, block)
    if isinstance(options.seed, Tensor):
        options = options._replace(seed=int(options.seed))
    call = _core.Call(q, k, v, options, None if rows is None else rows.tolist(), block=block)
    for profile in hooks.profiles:
        call = profile.timed(call, q, k, v, options)
    return call


def forward(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None, want_lse: bool, want_statistics: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, and the log-sum-exp and the statistics where they are wanted."""
    if reason := _device.unsupported_reason(q, k, v, options):
        report_fallback(reason)
        check_call(q, k, v, options, rows)
        result, lse = composite.attend(q, k, v, options, want_lse or want_statistics, rows)
        statistics = statistics_of(lse) if want_statistics and lse is not None else None
        output = result if v is None else empty_in_layout_of(q, result.shape).copy_(result)
        return output, lse if want_lse else None, statistics
    call = checked_call(q, k, v, options, rows)
    results = empty_results(q, v, call.output_shape, want_lse, want_statistics)
    call.forward(*results)
    return results


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    options: Options,
    rows: Tensor | None,
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """`upstream` is the output, its statistics, and the gradients of the output and of the log-sum-exp."""
    output, statistics, output_gradient, lse_gradient = upstream
    gradients = empty_gradients(q, k, v, options, wanted)
    if output_gradient is not None and _device.unsupported_reason(q, k, v, options):
        results = composite.gradients(q, k, v, options, rows, output_gradient, lse_gradient, wanted)
        return [
            None if x is None or result is None else x.copy_(result)
            for x, result in zip(gradients, results, strict=True)
        ]
    checked_call(q, k, v, options, rows).backward(output, statistics, output_gradient, lse_gradient, tuple(gradients))
    return gradients


def empty_gradients(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For q, k, v and the options that have one."""
    arguments = (q, k, v, *[getattr(options, name) for name in DIFFERENTIABLE])
    return [
        empty_in_layout_of(argument, argument.shape) if is_wanted and argument is not None else None
        for argument, is_wanted in zip(arguments, wanted, strict=True)
    ]


if not _compat.UNSUPPORTED:
    _compat.THREADS.unsupported_reason()  # Headwise's own pool gives the same results, so this is no fallback.
