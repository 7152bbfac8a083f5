"""The engine's dropout pattern (core/dropout.h) in PyTorch's integer operations, which wrap around as it needs."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _signed(word: int, bits: int) -> int:
    return word - (word >> (bits - 1) << bits)


def _shifted(x: Tensor, count: int) -> Tensor:
    """A right shift that brings zeros in."""
    return (x >> count) & ((1 << (8 * x.dtype.itemsize - count)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = x + _signed(0x9E3779B97F4A7C15, 64)
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB, 64)
    return x ^ _shifted(x, 31)


def kept_by_dropout(seed: Tensor, rate: float, heads_shape: Sequence[int], query: Tensor, key: Tensor) -> Tensor:
    """Whether each weight of `[*heads_shape, query, key]` stays. `query` is a column of indices, and `key` a row."""
    *batch, heads = heads_shape
    start = _mix(seed.to(query.device, torch.int64))
    entry = torch.arange(torch.Size(batch).numel(), device=query.device).reshape(*batch, 1, 1, 1)
    row = _mix(_mix(_mix(start + entry) + torch.arange(heads, device=query.device)[:, None, None]) + query)
    draw = (row.int() ^ _mix(~start + key).int()) * _signed(0x85EBCA6B, 32)
    draw = ((draw ^ _shifted(draw, 15)) + (row >> 32).int()) * _signed(0xC2B2AE35, 32)
    return _shifted(draw, 1) > int(rate * 2**31) - 1
