"""The attention function that transformers' models call."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._engine import hooks
from .._engine.options import Options
from ..torch import _device, _dispatch, _tensors
from ..torch._routes import composite
from ._batching import ragged, with_past
from ._lazy import as_stored
from ._masks import options_of
from ._packing import packed
from ._padding import texts_of
from ._version import TOO_OLD

try:
    from transformers.utils.output_capturing import _active_collector
except ImportError:  # It is private. Without it, only the models that pass the flag on return their maps.
    _active_collector = None


def recorded_outputs() -> Iterable[str]:
    """What transformers is collecting from the layers in this call, such as "attentions"."""
    if _active_collector is None:
        return ()
    if torch.compiler.is_compiling() and not getattr(_active_collector, "compiling", False):
        return ()
    return _active_collector.get() or ()


def _maps_are_wanted(flag: bool | None) -> bool:
    return bool(flag) or any(name.endswith("attentions") for name in recorded_outputs())


def _from_flags(queries: int, keys: int, causal: bool, window: int | None) -> Options:
    """As for sdpa: several causal queries start at the first key, even on a longer cache, and one stands last."""
    reach = None if window is None else window - 1
    offset = keys - 1 if causal and queries == 1 else 0
    return Options(causal=causal, left=reach, right=None if causal else reach, offset=offset)


def _from_mask(mask: Tensor, query: Tensor, keys: int) -> Options:
    if mask.shape[-1] != keys and mask.shape[-1] != 1:
        raise ValueError(
            f"the attention mask is for {mask.shape[-1]} keys, but this layer has {keys}. If a call was interrupted, "
            "its cache's layers have different lengths, and it cannot be used again"
        )
    if mask.shape[-1] == keys and mask.shape[-2] == query.shape[2] and (options := options_of(mask)) is not None:
        return options
    if not mask.is_floating_point():
        return Options(mask=mask.bool())
    # PyTorch's fused kernels take a bias only in the type of the queries.
    return Options(bias=_tensors.autocast(mask) if _device.unsupported_reason(query) else mask)


def _selected(mask: Tensor, indices: Tensor, keys: int) -> Tensor:
    """`mask`, with each query seeing only the keys in `indices`, which is `[batch, (heads,) queries, count]`.

    Up to transformers 5.25, sparse models do this themselves only under the names "eager" and "sdpa". Doing it twice
    changes nothing. An index that is out of range selects no key.
    """
    indices = indices.unsqueeze(1) if indices.dim() == 3 else indices
    indices = indices.long().where((indices >= 0) & (indices < keys), keys)
    hidden = indices.new_ones((*indices.shape[:-1], keys + 1), dtype=torch.bool).scatter(-1, indices, False)[..., :keys]
    return torch.where(hidden, torch.finfo(mask.dtype).min, mask) if mask.is_floating_point() else mask.bool() & ~hidden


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
    if TOO_OLD:  # Only a model that was not loaded or switched in the usual way gets here.
        raise RuntimeError(TOO_OLD)
    key, value = with_past(module, key, value, kwargs)
    requests, key_kind, value_kind = kwargs.get("headwise_requests"), None, None
    wants_maps = _maps_are_wanted(kwargs.get("output_attentions"))
    texts = texts_of(attention_mask)
    if texts is not None:
        if position_bias is not None or key.shape[2] != query.shape[2]:
            raise ValueError(f"{type(module).__name__} has a position bias or keys of its own, which cannot be packed")
        if texts.options is None or wants_maps or hooks.is_observed():  # Maps keep the tokens' usual places.
            query, key, value = (texts.packing.padded(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
            attention_mask = texts.padded_mask
    is_ragged = requests is not None or (texts is not None and attention_mask is not texts.padded_mask)
    indices = kwargs.get("indices")
    if kwargs.get("block_indices") is not None or (indices is not None and (is_ragged or attention_mask is None)):
        raise NotImplementedError(f'{type(module).__name__} selects keys by index; use attn_implementation="eager"')
    if requests is not None:
        q, k, v, options = ragged(requests, query, key, value)
    elif is_ragged and texts is not None and texts.options is not None:
        (q, k, v), options = (x.squeeze(0).transpose(0, 1) for x in (query, key, value)), texts.options
    elif attention_mask is not None:
        if indices is not None:
            attention_mask = _selected(attention_mask, indices, key.shape[2])
        options = _from_mask(attention_mask, query, key.shape[2])
    elif hasattr(module, "config"):  # A model's eager attention goes by its mask alone, whatever the flags say.
        options = Options()
    else:
        options = _from_flags(query.shape[2], key.shape[2], bool(is_causal), sliding_window)
    if not is_ragged:
        if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("cu_seq_lens_k") is not None:
            options = packed(options, module, query, key, kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
        q, (k, key_kind), (v, value_kind) = query, as_stored(key), as_stored(value)
    bias = options.bias
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    sinks: Any = kwargs.get("sinks") if s_aux is None else s_aux
    for_each_query = sinks is not None and sinks.dim() == 4
    options = options._replace(
        bias=bias,
        sinks=None if sinks is None or for_each_query else sinks.reshape(-1),
        scale=None if scaling is None else float(scaling),
        softcap=float(softcap) if softcap else None,
        dropout=float(dropout) if module.training else 0.0,
        key_kind=key_kind,
        value_kind=value_kind,
    )

    attend: Callable[..., Any] = _dispatch.attend
    if reason := _dispatch.unsupported_reason(query, value):
        _tensors.fall_back(reason)
        attend = composite.attend
    if for_each_query:
        attend = functools.partial(_with_sinks, attend, sinks)
    if is_ragged:
        output = attend(q, k, v, options, False)[0]
        unused = query.shape[2] - len(q)
        return (functional.pad(output, (0, 0, 0, 0, 0, unused)) if unused else output).unsqueeze(0), None
    if wants_maps:
        output, weights = _dispatch.attend_through_weights(q, k, v, options, attend)
    else:
        output, weights = attend(q, k, v, options, False)[0], None
    if (
        options.mask is not None
        and sinks is None
        and query.shape[2] > 1
        and getattr(module, "_headwise_padding_is_read", False)
    ):
        # A row that sees no key has got zeros, where eager averages all the values.
        mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], 1)
        output = output.where(output.any(-1, keepdim=True), mean.to(output.dtype))
    if texts is not None:
        real = texts.packing.real[:, None, :, None]
        return texts.packing.packed(output.transpose(1, 2)), None if weights is None else weights.where(real, 0)
    return output.transpose(1, 2).contiguous(), weights


def _with_sinks(
    attend: Callable[..., Any], sinks: Tensor, q: Tensor, k: Tensor, v: Tensor | None, options: Options, _: bool
) -> tuple[Tensor, None]:
    """A sink for each query leaves its keys the share Σe / (Σe + e^sink)."""
    result, lse = attend(q, k, v, options, True)
    return (result * torch.sigmoid(lse[..., None] - sinks)).to(result.dtype), None
