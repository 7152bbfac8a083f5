"""The attention function that transformers' models call."""

from typing import Any

import torch
from torch import Tensor

from .._options import Options
from ..torch import _stock, _tensors
from ._masks import LazyMask

try:
    from transformers.utils.output_capturing import _active_collector
except ImportError:  # It is private. Without it, only the models that pass the flag on return their maps.
    _active_collector = None


def _maps_are_wanted(flag: bool | None) -> bool:
    if flag or _active_collector is None:
        return bool(flag)
    if torch.compiler.is_compiling() and not getattr(_active_collector, "compiling", False):
        return False
    return any(name.endswith("attentions") for name in _active_collector.get() or ())


def _without_mask(queries: int, keys: int, causal: bool, window: int | None) -> Options:
    """As for sdpa: several causal queries start at the first key, even on a longer cache, and one stands last."""
    reach = None if window is None else window - 1
    offset = keys - 1 if causal and queries == 1 else 0
    return Options(causal=causal, left=reach, right=None if causal else reach, offset=offset)


def _from_mask(mask: Tensor, keys: int) -> Options:
    if isinstance(mask, LazyMask) and mask.shape[-1] == keys:
        return mask.options
    if mask.dim() != 4:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; expected [batch, heads, queries, keys]")
    mask = mask[..., :keys]
    return Options(bias=mask) if mask.is_floating_point() else Options(mask=mask.bool())


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, length, size]`, and returns `[batch, queries, heads, size]` and perhaps the weights."""
    for name in ("indices", "block_indices"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} selects keys by {name}; load it with attn_implementation="eager"'
            )
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = _without_mask(query.shape[2], key.shape[2], bool(causal), sliding_window)
    else:
        options = _from_mask(attention_mask, key.shape[2])  # A mask has the window in it already.
    bias = options.bias
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    sinks = kwargs.get("sinks") if s_aux is None else s_aux
    options = options._replace(
        bias=bias,
        sinks=None if sinks is None else sinks.reshape(-1),
        seed=_tensors.as_seed(None, query) if dropout > 0 else None,
        scale=None if scaling is None else float(scaling),
        softcap=float(softcap) if softcap else None,
        dropout=float(dropout),
    )

    reason = _tensors.unsupported_reason(query, value)
    if reason is not None:
        _tensors.fall_back(reason)
    attend = _tensors.attend if reason is None else _stock.attend
    output = attend(query, key, value, options, False, None)[0]
    weights = (
        attend(query, key, None, options, False, None)[0] if _maps_are_wanted(kwargs.get("output_attentions")) else None
    )
    return output.transpose(1, 2).contiguous(), weights
