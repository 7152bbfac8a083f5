"""PyTorch's functional attention."""

from typing import Any

import torch
from torch import Tensor

from .._engine.fallback import unknown_reason
from .._engine.options import Options
from .._engine.scalars import as_flag, as_number
from . import _compat, _dispatch, _drop_in, _tensors
from ._routes.host import has_fused_operator


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, fused for every mask, for dropout, and in training.

    A boolean `attn_mask` attends where it is True, and a float one is added to the scores. It may be combined
    with `is_causal`, which puts the first query at the first key. A call with any other keyword stays with PyTorch.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        if isinstance(query, torch.fx.Proxy):  # It cannot trace the checks, so it gets one node for the whole call.
            arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
            return query.tracer.create_proxy("call_function", scaled_dot_product_attention, arguments, unknown)
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            _tensors.check_input(name, tensor)
    reason = unknown_reason(unknown) if unknown else _compat.UNSUPPORTED or _compat.ATTENTION.unsupported_reason()
    if reason := reason or _dispatch.unsupported_reason(query, value):
        stock = _compat.stock_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa, **unknown
        )
        _tensors.fall_back(reason)  # Afterwards, so that a misspelt argument is PyTorch's error and nothing else.
        return stock
    if not query.dtype == key.dtype == value.dtype:  # PyTorch refuses what `headwise.attention` would take.
        _tensors.check_same_types(*map(_tensors.autocast, (query, key, value)))
    if not enable_gqa:
        _refuse_grouped_heads(query, key, value)

    causal = is_causal is True or (is_causal is not False and as_flag("is_causal", is_causal))
    mask = bias = None
    offset = 0
    if type(attn_mask).__name__ == "CausalBias":  # Its module is slow to import.
        if attn_mask.variant.name == "LOWER_RIGHT":  # type: ignore[union-attr]
            offset = key.shape[-2] - query.shape[-2]
        offset, causal = min(offset, 0) if causal else offset, True
    elif attn_mask is not None:
        if _tensors.check_input("attn_mask", attn_mask).dtype == torch.bool:
            mask = attn_mask
        elif attn_mask.is_floating_point():
            bias = _tensors.autocast(attn_mask)
        else:
            raise TypeError(f"attn_mask has type {attn_mask.dtype}; expected bool or floating-point numbers")
    dropout = as_number("dropout_p", dropout_p)
    scale = None if scale is None else as_number("scale", scale)
    options = Options(mask, bias, causal=causal, offset=offset, scale=scale, dropout=dropout)
    if not _drop_in.is_recorded(query, key, value, bias):
        output: Tensor = _dispatch.attend(query, key, value, options, False)[0]
        return output
    is_fused = has_fused_operator(query, key, value, bias if mask is None else mask, dropout, enable_gqa)
    return _drop_in.attend(query, key, value, options, is_fused)


def _refuse_grouped_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    heads = query.shape[-3] if query.ndim > 2 else 1
    for name, tensor in (("key", key), ("value", value)):
        own = tensor.shape[-3] if tensor.ndim > 2 else 1
        if own != heads and own != 1 and heads != 1:
            raise ValueError(f"{name} has {own} heads and query has {heads}; pass enable_gqa=True to share them")
