"""`aten::_native_multi_head_attention`, where the eval paths of `nn.MultiheadAttention` and its encoder end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._engine.fallback import is_strict
from ..._engine.options import Options
from .. import _compat, _dispatch
from .._dispatch import reason_to_decline
from ._choice import FLOATS, declined, replace_kernel


def _visible(mask: Tensor, kind: int | None, batch: int, heads: int, length: int) -> Tensor | None:
    """None unless it has the shape of its kind. As in PyTorch's kernel, any value but 0 hides."""
    shapes = {0: (length, length), 1: (batch, length), 2: (batch, heads, length, length)}
    if kind not in shapes or mask.shape != shapes[kind]:
        return None
    return (mask == 0)[:, None, None, :] if kind == 1 else mask == 0


def _multi_head_attention(
    stock: Callable[[], Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    input_weight: Tensor,
    input_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The whole layer, on `[batch, length, width]` or a nested batch. PyTorch keeps any call that it would refuse."""
    # PyTorch's layers come here only for self-attention.
    is_usual = query is key is value and query.dim() == 3 and query.dtype in FLOATS and query.numel() > 0
    if not is_usual or heads < 1 or width % heads or input_weight.shape != (3 * width, width):
        return stock()
    if query.is_nested:
        if need_weights or mask is not None or not query.is_contiguous():
            return declined("nested tensors come with a mask or ask for the weights", stock)
        if reason := _compat.NESTED.unsupported_reason():
            return declined(reason, stock)
        numbers, sizes = _compat.unnested(query)
        if not (sizes[:, 1] == width).all():
            return stock()
        tokens, options = numbers.view(-1, width), Options(query_starts=functional.pad(sizes[:, 0].cumsum(0), (1, 0)))
    else:
        visible = None if mask is None else _visible(mask, mask_type, len(query), heads, query.shape[1])
        if query.shape[2] != width or (visible is None and mask is not None):
            return stock()
        tokens, options = query, Options(mask=visible)
    sample = tokens.unflatten(-1, (heads, -1)).transpose(-3, -2)
    if reason := reason_to_decline(sample, sample, sample, False):
        return declined(reason, stock)
    if need_weights and not is_strict():
        return declined("PyTorch is faster at returning the weights; pass need_weights=False if you need none", stock)

    q, k, v = functional.linear(tokens, input_weight, input_bias).unflatten(-1, (3, heads, -1)).unbind(-3)
    if query.is_nested:
        output = functional.linear(_dispatch.attend(q, k, v, options, False)[0].flatten(1), output_weight, output_bias)
        return _compat.nested_like(query, output.flatten()), None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = _dispatch.attend(q, k, None, options, False)[0] if need_weights else None
    attended = _dispatch.attend(q, k, v, options, False)[0] if weights is None else weights @ v
    output = functional.linear(attended.transpose(1, 2).flatten(2), output_weight, output_bias)
    return output, weights.mean(1) if weights is not None and average_weights else weights


def register(library: torch.library.Library) -> None:
    for key in ("CPU", "NestedTensorCPU") if _compat.NATIVE_LAYER.holds() else ():
        replace_kernel(library, _compat.NATIVE_LAYER.name, key, _multi_head_attention)
