"""Paged, ragged and latent caches, each against the plain way to the same result."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ..._engine.attention import attention, varlen_attention
from .shapes import spelled
from .workload import OURS, Settings, Workload

_HEADS, _KEY_HEADS, _SIZE = 32, 8, 128
_PAGE_LENGTH = 16


def _paged(name: str, queries: int, keys: int, dtype: torch.dtype) -> Workload:
    q = torch.randn(queries, _HEADS, _SIZE, dtype=dtype)
    rows = [torch.randn(keys, _KEY_HEADS, _SIZE, dtype=dtype) for _ in "kv"]
    order = torch.randperm(keys // _PAGE_LENGTH)
    pages = [x.unflatten(0, (-1, _PAGE_LENGTH))[order.argsort()] for x in rows]
    starts, lengths = torch.tensor([0, queries]), torch.tensor([keys])
    attend = partial(varlen_attention, q, query_starts=starts, causal=True)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(attend, *pages, block_table=order[None], key_lengths=lengths),
        "Own, in a row": partial(attend, *rows, key_starts=torch.tensor([0, keys])),
    }
    by_heads = [x.transpose(0, 1).contiguous() for x in (q, *rows)]
    asides: dict[str, Callable[[], Any]] = {
        "Own, head by head": lambda: attention(*by_heads, causal=True, offset=keys - queries).transpose(0, 1)
    }
    name = f"{name}, pages of {_PAGE_LENGTH}, {str(dtype).removeprefix('torch.')}"
    return Workload(
        name, spelled(1, _HEADS, _KEY_HEADS, queries, keys, _SIZE), contenders, asides=asides, tolerance=1e-2
    )


def _ragged(sequences: int, most_keys: int) -> Workload:
    lengths = torch.randint(most_keys // 32, most_keys + 1, (sequences,))
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    q = torch.randn(sequences, _HEADS, _SIZE)
    padded = [torch.randn(sequences, _KEY_HEADS, present.shape[1], _SIZE) for _ in "kv"]
    k, v = (x.transpose(1, 2)[present] for x in padded)
    key_starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

    def stock(queries: Tensor) -> Tensor:
        return sdpa(queries, padded[0], padded[1], present[:, None, None], enable_gqa=True).view(q.shape)

    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(varlen_attention, q, k, v, torch.arange(sequences + 1), key_starts),
        "PyTorch, padded": partial(stock, q[:, :, None]),
    }
    asides: dict[str, Callable[[], Any]] = {
        "PyTorch, heads folded": partial(stock, q.view(sequences, _KEY_HEADS, -1, _SIZE))
    }
    shape = spelled(sequences, _HEADS, _KEY_HEADS, 1, most_keys, _SIZE)
    return Workload("Ragged decode", shape, contenders, asides=asides, bytes_read=k.nbytes + v.nbytes)


def _latent(heads: int, keys: int) -> Workload:
    """DeepSeek's: one head of 576, whose first 512 are the value."""
    q, k = torch.randn(1, heads, 1, 576), torch.randn(1, 1, keys, 576)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(attention, q, k, k[..., :512]),
        "PyTorch, heads folded": lambda: sdpa(q.transpose(1, 2), k, k[..., :512]).transpose(1, 2),
    }
    return Workload("Latent decode", f"1,{heads}/1,1x{keys},576", contenders, operations=2.0 * heads * keys * 1088)


def cache_workloads(_: Settings) -> Iterator[Workload]:
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.float16):
        yield _paged("Prefill", 2048, 2048, dtype)
        yield _paged("Decode", 1, 16384, dtype)
    yield _ragged(64, 1024)
    yield _latent(16, 8192)
