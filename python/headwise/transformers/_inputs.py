"""What a model gives its attention, such as a mask, packed texts, pages or a quantized cache, as a call's options."""

from typing import Any

import torch
from torch import Tensor

from .._engine.options import Options
from ..torch import _compat, _device, _tensors
from ._cache.paged import ragged_call, with_past
from ._lazy_tensor import as_stored
from ._masks import options_of
from ._packed_texts import texts_of

#: The keywords of an attention function that `call_of` honours. Those on the first line may come by position.
KEYWORDS: tuple[str, ...] = ("dropout", "scaling", "is_causal", "softcap", "s_aux", "sliding_window", "position_bias")
KEYWORDS += ("sinks", "indices", "output_attentions")


def call_of(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, given: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """q, k, v and the options. Continuous batching and packing are ragged. Sinks for each query keep four axes."""
    key, value = with_past(module, key, value, given)
    requests, indices = given.get("headwise_requests"), given.get("indices")
    if given.get("block_indices") is not None or (indices is not None and (requests is not None or mask is None)):
        raise NotImplementedError(f'{type(module).__name__} selects keys by index; use attn_implementation="eager"')
    queries, keys, key_kind, value_kind = query.shape[2], key.shape[2], None, None
    if requests is not None:
        query, key, value, options = ragged_call(requests, query, key, value)
    elif (texts := texts_of(mask)) is not None and texts.options is not None:
        (query, key, value), options = (x.squeeze(0).transpose(0, 1) for x in (query, key, value)), texts.options
    else:
        if mask is not None:
            options = _from_mask(mask if indices is None else _selected(mask, indices, keys), query, keys)
        elif hasattr(module, "config"):  # A model's eager attention goes by its mask alone, whatever the flags say.
            options = Options()
        else:
            options = _from_flags(queries, keys, bool(given.get("is_causal")), given.get("sliding_window"))
        if given.get("cu_seq_lens_q") is not None and given.get("cu_seq_lens_k") is not None:
            options = _packed(options, module, query, key, given["cu_seq_lens_q"], given["cu_seq_lens_k"])
        (key, key_kind), (value, value_kind) = as_stored(key), as_stored(value)
    bias, scale, softcap = options.bias, given.get("scaling"), given.get("softcap")
    if (position_bias := given.get("position_bias")) is not None:
        bias = position_bias if bias is None else bias + position_bias
    sinks = given.get("sinks") if given.get("s_aux") is None else given["s_aux"]
    options = options._replace(
        bias=bias,
        sinks=sinks if sinks is None or sinks.dim() == 4 else sinks.reshape(-1),
        scale=None if scale is None else float(scale),
        softcap=float(softcap) if softcap else None,
        dropout=float(given.get("dropout", 0.0)) if module.training else 0.0,
        key_kind=key_kind,
        value_kind=value_kind,
    )
    return query, key, value, options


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


def _texts(bounds: Tensor, tokens: Tensor) -> Tensor:
    """The number of each token's text. Tokens count on through the rows of the batch."""
    index = torch.arange(tokens.shape[0] * tokens.shape[2], device=tokens.device).view(tokens.shape[0], -1)
    return (
        (index[..., None] >= bounds[1:]).sum(-1)
        if _compat.is_traced()
        else torch.bucketize(index, bounds[1:], right=True)
    )


def _packed(
    options: Options, module: torch.nn.Module, q: Tensor, k: Tensor, query_bounds: Tensor, key_bounds: Tensor
) -> Options:
    """`options`, with no query seeing the keys of another text. The bounds are read as flash attention reads them."""
    query_bounds, key_bounds = query_bounds.to(q.device, torch.int64), key_bounds.to(q.device, torch.int64)
    counts = [x.shape[0] * x.shape[2] for x in (q, k)]
    # Under a padding mask flash attention ignores them. And a model hands its text's on to its other towers.
    is_padded = options.mask is not None and options.mask.shape[-2] == 1
    may_not_fit = is_padded or (hasattr(module, "config") and not hasattr(module.config, "vocab_size"))
    if _compat.is_traced() or not q.is_cpu:  # Their values cannot be read, or only by waiting.
        are_same = counts[0] == counts[1]
        fit = (query_bounds[-1] == counts[0]) & (key_bounds[-1] == counts[1])
        fit = fit & (query_bounds == key_bounds).all() if are_same else fit
        if not may_not_fit:
            _compat.assert_async(fit, "cu_seq_lens_q and cu_seq_lens_k do not fit the tokens")
        query_bounds, key_bounds = query_bounds.where(fit, counts[0]), key_bounds.where(fit, counts[1])
    else:
        lists = query_bounds.tolist(), key_bounds.tolist()
        are_same = lists[0] == lists[1]
        if len(lists[0]) != len(lists[1]) or any(
            x[:1] != [0] or x[-1] != count or x != sorted(x) for x, count in zip(lists, counts, strict=True)
        ):
            if may_not_fit:
                return options
            raise ValueError(
                f"cu_seq_lens_q is {lists[0]} and cu_seq_lens_k is {lists[1]}; expected as many bounds in each, "
                f"rising from 0 to the {counts[0]} queries and the {counts[1]} keys"
            )
    key_texts = _texts(key_bounds, k)
    if are_same:
        return options._replace(segments=key_texts, offset=0)

    # Each text's last query stands at its last key.
    query_texts = _texts(query_bounds, q)
    position = (
        torch.arange(counts[0], device=q.device).view_as(query_texts) + (key_bounds - query_bounds)[query_texts + 1]
    )
    ahead = torch.arange(counts[1], device=q.device).view_as(key_texts)[:, None, :] - position[..., None]
    visible = query_texts[..., None] == key_texts[:, None, :]
    if options.causal or options.right is not None:
        visible &= ahead <= (0 if options.causal else options.right or 0)
    if options.left is not None:
        visible &= ahead >= -options.left
    return Options(
        mask=visible[:, None] if options.mask is None else visible[:, None] & options.mask, bias=options.bias
    )
