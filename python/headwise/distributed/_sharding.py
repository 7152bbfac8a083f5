"""Cutting a tensor into the ranks' slices, and joining them again."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.scalars import bounded_integer, check_choice
from ..torch._tensors import check_input
from ._agreement import Facts, checked_group, exchange, outline, require_same
from ._layouts import LAYOUTS, Chunk, chunks_of, even_lengths


def _select(whole: Tensor, dim: int, chunks: Sequence[Chunk]) -> Tensor:
    return torch.cat([whole.narrow(dim, chunk.first, chunk.size) for chunk in chunks], dim)


def _checked_dim(x: Tensor, dim: Any, layout: str) -> int:
    check_choice("layout", layout, LAYOUTS)
    rank = check_input("x", x).dim()
    return bounded_integer("dim", dim, -rank, rank - 1) % rank


def shard(x: Tensor, dim: int = -2, *, group: Any = None, layout: str = "contiguous") -> Tensor:
    """A copy of this rank's slice of a whole sequence, which runs along `dim`. Nothing is sent."""
    dim, group = _checked_dim(x, dim, layout), checked_group(group)
    return _select(x, dim, chunks_of(even_lengths(x.shape[dim], group.size()), layout)[group.rank()])


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, chunks: list[list[Chunk]], group: dist.ProcessGroup) -> Tensor:
        ctx.arguments = dim, chunks[group.rank()], group
        own = x.movedim(dim, 0)
        longest = max(sum(chunk.size for chunk in theirs) for theirs in chunks)
        slices = own.new_empty(group.size(), longest, *own.shape[1:])
        padded = own.new_zeros(slices.shape[1:])
        padded[: len(own)] = own
        if padded.numel() > 0:
            # As bytes, since Gloo does not take every type.
            targets = [part.view(-1).view(torch.uint8) for part in slices]
            dist.all_gather(targets, padded.view(-1).view(torch.uint8), group)
        order = sorted((chunk, rank) for rank, theirs in enumerate(chunks) for chunk in theirs)
        parts = [slices[rank].narrow(0, chunk.start, chunk.size).movedim(0, dim) for chunk, rank in order]
        return torch.cat(parts, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, chunks, group = ctx.arguments
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(wide, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=group)
        return _select(total, dim, chunks).to(gradient.dtype), None, None, None


def gather(x: Tensor, dim: int = -2, *, group: Any = None, layout: str = "contiguous") -> Tensor:
    """The whole sequence, on every rank. Its gradient is that of the sum of the ranks' losses."""
    group = checked_group(group)

    def prepare() -> tuple[int, Facts]:
        axis = _checked_dim(x, dim, layout)
        same = {"the function": "gather", "layout": layout, "x": outline(x, axis)}
        return axis, {"same": same, "length": x.shape[axis]}

    axis, everyone = exchange(group, x, prepare)
    require_same(everyone)
    whole: Tensor = Gather.apply(x, axis, chunks_of([facts["length"] for facts in everyone], layout), group)
    return whole
