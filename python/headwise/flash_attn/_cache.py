"""The cache of `flash_attn_with_kvcache`: where each sequence's keys lie, and the writing of new ones."""

import torch
from torch import Tensor


def for_each_sequence(name: str, value: int | Tensor, q: Tensor) -> Tensor:
    values = torch.as_tensor(value, device=q.device)
    if values.is_floating_point() or values.shape not in ((), (len(q),)):
        raise ValueError(f"{name} has shape {list(values.shape)}; expected an integer for each of {len(q)} sequences")
    return values.long().expand(len(q))


def page_table(q: Tensor, block_table: Tensor | None, rows: Tensor | None) -> Tensor:
    """A cache that is not paged has one page for each sequence."""
    if block_table is None:
        rows = torch.arange(len(q), device=q.device) if rows is None else rows
        return for_each_sequence("cache_batch_idx", rows, q)[:, None]
    if rows is not None:
        raise ValueError("cache_batch_idx and block_table are both given; expected at most one")
    if block_table.dim() != 2 or len(block_table) != len(q):
        raise ValueError(f"block_table has shape {list(block_table.shape)}; expected a row for each of {len(q)}")
    return block_table


def slots(cache: Tensor, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The pages and the places in them."""
    page_length = cache.shape[1]
    room = table.shape[1] * page_length
    if ((positions < 0) | (positions >= room)).any():
        raise ValueError(f"the new keys reach position {int(positions.max())}, and the cache holds 0 to {room - 1}")
    pages = table.long().gather(1, positions // page_length)
    if ((pages < 0) | (pages >= len(cache))).any():
        raise ValueError(f"the new keys go to a row or page that is not among the cache's {len(cache)}")
    return pages, positions % page_length


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool) -> Tensor:
    """Turns the first `2 * cos.shape[1]` channels of `[batch, length, heads, size]`."""
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1] or (positions >= len(cos)).any():
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}; expected a row for each "
            f"position up to {int(positions.max())}, of at most {x.shape[-1] // 2} numbers"
        )
    pairs, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    first = slice(0, 2 * pairs, 2) if is_interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if is_interleaved else slice(pairs, 2 * pairs)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result
