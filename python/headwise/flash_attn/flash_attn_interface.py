"""Attention on `[batch, length, heads, size]`. The last query stands at the last key, and −1 opens a window's side.

`deterministic`, `num_splits` and the longest lengths change nothing: Headwise's bits always repeat.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.attention import attention, attention_weights, varlen_attention
from ..torch import _spare_tokens, _tensors
from . import _cache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, alibi: Tensor | None
) -> dict[str, Any]:
    left, right = (None if side < 0 else side for side in window)
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": (left, right),
        "softcap": softcap if softcap > 0 else None,
        "alibi": None if alibi is None else alibi.detach(),
    }


def _check_axes(axes: int, **tensors: Tensor) -> None:
    layout = "[batch, length, heads, size]" if axes == 4 else "[tokens, heads, size]"
    for name, x in tensors.items():
        if _tensors.check_input(name, x).dim() != axes:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected {layout}")


def _parts(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    if _tensors.check_input(name, packed).dim() < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(packed.shape)}; expected [..., {len(name)}, heads, size]")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs` it also returns the log-sum-exp, and under dropout the weights, negative if dropped."""
    _check_axes(4, q=q, k=k, v=v)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["offset"] = k.shape[1] - q.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not return_attn_probs:
        return attention(q, k, v, dropout=dropout_p, **options).transpose(1, 2).contiguous()
    dropping: dict[str, Any] = {"dropout": dropout_p, "seed": _tensors.as_seed(None, q)} if dropout_p > 0 else {}
    output, lse = attention(q, k, v, return_lse=True, **options, **dropping)
    signed = q.new_empty(0)
    if dropping:
        weights, kept = (attention_weights(q.detach(), k.detach(), **options, **more) for more in ({}, dropping))
        signed = weights.where(kept != 0, -weights)
    return output.transpose(1, 2).contiguous(), lse, signed


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, length, 3, heads, size]`."""
    q, k, v = _parts("qkv", qkv)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[batch, length, 2, heads, size]`."""
    k, v = _parts("kv", kv)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """On `[tokens, heads, size]`, where `cu_seqlens` has each sequence's first token, and then the last one's end.

    Tokens outside the sequences get zeros.
    """
    _check_axes(3, q=q)
    _tensors.check_input("k", k)
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError("the dropped weights of a ragged call cannot be returned; call flash_attn_func")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _spare_tokens.placed(q, k, (cu_seqlens_q, cu_seqlens_k), None, block_table, options["alibi"])
    result = varlen_attention(q, k, v, dropout=dropout_p, return_lse=bool(return_attn_probs), **options)
    return (result[0].contiguous(), result[1].T, q.new_empty(0)) if return_attn_probs else result.contiguous()


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[tokens, 3, heads, size]`."""
    q, k, v = _parts("qkv", qkv)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[tokens, 2, heads, size]`."""
    k, v = _parts("kv", kv)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, in place, and attends to all that they then hold.

    With rotary tables, the new keys are turned by their positions. So are the queries, which all stand at the first
    new key unless the call is causal or has a window. There are no gradients.
    """
    _check_axes(4, q=q, k_cache=k_cache, v_cache=v_cache)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("one of k and v, or of rotary_cos and rotary_sin, is None; expected both or neither")
    if (k is not None and cache_seqlens is None) or (k is None and rotary_cos is not None):
        raise ValueError("new keys need cache_seqlens, and rotary positions need new keys")
    if cache_leftpad is not None and block_table is not None:
        raise ValueError("cache_leftpad and block_table are both given; expected at most one")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _cache.page_table(q, block_table, cache_batch_idx)
    room = table.shape[1] * k_cache.shape[1]
    lengths = _cache.for_each_sequence("cache_seqlens", room if cache_seqlens is None else cache_seqlens, q)
    batch, queries = q.shape[:2]

    if k is not None and v is not None:
        _check_axes(4, k=k, v=v)
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            if new.shape != (shape := (batch, k.shape[1], *cache.shape[2:])):
                raise ValueError(f"{name} has shape {list(new.shape)}; expected {list(shape)}")
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        places = _cache.slots(k_cache, table, positions)
        if rotary_cos is not None and rotary_sin is not None:
            is_ordered = causal or options["window"] != (None, None)
            query_positions = lengths[:, None] + torch.arange(queries if is_ordered else 1, device=q.device)
            q = _cache.rotated(q, rotary_cos, rotary_sin, query_positions, rotary_interleaved)
            k = _cache.rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        k_cache[places], v_cache[places] = k.to(k_cache.dtype), v.to(v_cache.dtype)
        lengths = lengths + k.shape[1]

    if cache_leftpad is None:
        starts = torch.arange(batch + 1, device=q.device) * queries
        options |= {"block_table": table, "key_lengths": lengths}
        results = varlen_attention(q.flatten(0, 1), k_cache, v_cache, starts, return_lse=True, **options)
        output, lse = (x.unflatten(0, (batch, queries)) for x in results)
        return (output.contiguous(), lse.transpose(1, 2)) if return_softmax_lse else output.contiguous()
    first = _cache.for_each_sequence("cache_leftpad", cache_leftpad, q)
    keys, values = (x[:batch] if cache_batch_idx is None else x[table[:, 0]] for x in (k_cache, v_cache))
    options |= {"key_lengths": lengths, "offset": lengths - queries}
    options["mask"] = torch.arange(room, device=q.device) >= first[:, None, None, None]
    output, lse = attention(q.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), return_lse=True, **options)
    output = output.transpose(1, 2).contiguous()
    return (output, lse) if return_softmax_lse else output
