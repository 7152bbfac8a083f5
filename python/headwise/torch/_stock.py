"""The contract in PyTorch's own operations, for devices that Headwise has no kernels for. It needs quadratic memory."""

import math

import torch
from torch import Tensor

from .._options import Options


def _per_entry(values: Tensor) -> Tensor:
    return values[..., None, None, None]


def _visible(options: Options, position: Tensor, key: Tensor) -> Tensor | None:
    conditions = [] if options.mask is None else [options.mask]
    if options.causal or options.right is not None:
        conditions.append(key <= position + (0 if options.causal else options.right or 0))
    if options.left is not None:
        conditions.append(key >= position - options.left)
    if options.key_lengths is not None:
        conditions.append(key < _per_entry(options.key_lengths))
    if options.segments is not None:
        ids = options.segments[..., None, None, :]
        inside = position.clamp(0, len(key) - 1)
        shape = torch.broadcast_shapes(ids.shape[:-1], inside.shape[:-1])
        own = ids.expand(*shape, -1).gather(-1, inside.expand(*shape, 1))
        conditions.append((ids == own) & (inside == position))
    visible = None
    for condition in conditions:
        visible = condition if visible is None else visible & condition
    return visible


def _with_heads_of(q: Tensor, x: Tensor) -> Tensor:
    grouped = q.dim() > 2 and x.dim() > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if grouped else x


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    queries, keys = q.shape[-2], k.shape[-2]
    uses_positions = options.causal or any(
        x is not None for x in (options.left, options.right, options.segments, options.alibi)
    )
    if uses_positions and queries != keys and options.offset is None and options.offsets is None:
        raise ValueError(
            f"an offset is needed when there are {queries} queries and {keys} keys: 0, or {keys - queries}"
        )
    key = torch.arange(keys, device=q.device)
    position = torch.arange(queries, device=q.device)[:, None]
    position = position + (options.offset or 0 if options.offsets is None else _per_entry(options.offsets))

    wide = torch.promote_types(q.dtype, torch.float32)
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if options.scale is None else options.scale
    scores = (q.to(wide) * scale) @ _with_heads_of(q, k).to(wide).mT
    shape = scores.shape
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.bias is not None:
        scores = scores + options.bias.to(wide)
    if options.alibi is not None:
        scores = scores - options.alibi.to(wide)[..., None, None] * (position - key).abs()
    visible = _visible(options, position, key)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    scores = scores.reshape(shape) if scores.numel() == shape.numel() else scores
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(wide)[..., None, None].expand(*scores.shape[:-1], 1)], -1)

    if rows is not None:
        scores = scores[..., rows, :]
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = torch.nn.functional.dropout(scores.softmax(-1).masked_fill(blind, 0)[..., :keys], options.dropout)
    output = weights if v is None else weights @ _with_heads_of(q, v).to(wide)
    return output.to(q.dtype), scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf) if want_lse else None
