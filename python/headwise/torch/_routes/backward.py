"""The backward pass of the direct, eager and operator routes. It may be traced where the forward pass was not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine.options import Options, arrays_of
from .. import _compat, _kernels, _ops
from . import composite
from .host import has_fused_operator

_FEW_ROWS = 2048


def needs_float32(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> bool:
    """Whether the backward pass of a 16-bit call must not take dO·O from the rounded output.

    That rounding is most of the gradients' error where a row's weight lies on one key, or the values share an offset.
    PyTorch's fused kernel has the same error, to within chance, which evens out over many rows. Its math path has not.
    """
    if q.dtype.itemsize > 2 or v is None or not q.is_cpu or options.query_starts is not None:
        return False
    has_one_key_head = k.dim() > 2 and k.shape[-3] == 1  # PyTorch may have been asked to broadcast it.
    masks = (options.mask, options.bias)
    is_fused = all(has_fused_operator(q, k, v, mask, options.dropout, not has_one_key_head) for mask in masks)
    return not is_fused or q.shape[0] * q.shape[1] * q.shape[2] < _FEW_ROWS


@torch.no_grad()
def forward_again(q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None) -> Sequence[Any]:
    """The output and its statistics."""
    if _compat.is_plain_eager((q, k, v, *arrays_of(options).values())):
        return _kernels.forward(q, k, v, options, rows, False, True)[::2]
    return tuple(_ops.attention(*_ops.arguments(q, k, v, options, rows, False, True))[::2])


def gradients(
    q: Tensor, k: Tensor, v: Any, options: Options, rows: Tensor | None, upstream: Sequence[Any], wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """For `_ops.GRADIENTS`. `upstream` is `_ops.UPSTREAM`."""
    output, statistics, output_gradient, lse_gradient = upstream
    if output_gradient is None:
        output_gradient = torch.zeros_like(output)
    if _compat.has_forward_derivatives():
        return composite.gradients(q, k, v, options, rows, output_gradient, lse_gradient, wanted)
    if needs_float32(q, k, v, options):  # Autograd rounds each gradient to its input's type.
        q, k, v = (x.float() if x.is_floating_point() and x.dtype.itemsize == 2 else x for x in (q, k, v))
        output, statistics = forward_again(q, k, v, options, rows)
    upstream = (output, statistics, output_gradient, lse_gradient)
    if not torch.is_grad_enabled() and _compat.is_plain_eager((q, k, v, rows, *arrays_of(options).values(), *upstream)):
        return _kernels.backward(q, k, v, options, rows, upstream, wanted)
    results = _ops.attention_backward(*_ops.arguments(q, k, v, options, rows, *upstream, list(wanted)))
    return [gradient if is_wanted else None for is_wanted, gradient in zip(wanted, results, strict=True)]
