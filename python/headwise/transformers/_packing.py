"""Texts packed one after another, with `cu_seq_lens` as their bounds, read as flash attention reads them."""

import torch
from torch import Tensor

from .._engine.options import Options
from ..torch import _compat


def _texts(bounds: Tensor, tokens: Tensor) -> Tensor:
    """The number of each token's text. Tokens count on through the rows of the batch."""
    index = torch.arange(tokens.shape[0] * tokens.shape[2], device=tokens.device).view(tokens.shape[0], -1)
    return (
        (index[..., None] >= bounds[1:]).sum(-1)
        if _compat.is_traced()
        else torch.bucketize(index, bounds[1:], right=True)
    )


def packed(
    options: Options, module: torch.nn.Module, q: Tensor, k: Tensor, query_bounds: Tensor, key_bounds: Tensor
) -> Options:
    """`options`, with no query seeing the keys of another text."""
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
            torch._assert_async(fit, "cu_seq_lens_q and cu_seq_lens_k do not fit the tokens")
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
