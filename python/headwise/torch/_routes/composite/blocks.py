"""A call cut into blocks of queries, and which keys each query sees. The composite path works on these."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._engine.blocks import shape_of_numbers
from ...._engine.options import TABLE, Options, arrays_of

_FEWEST_ROWS = 16


class Block(NamedTuple):
    #: Of the result, and the keys that those may see.
    rows: slice
    keys: slice


WHOLE = Block(slice(None), slice(None))


def output_shape(q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None) -> list[int]:
    """The engine's rule, on sizes that may be symbolic."""
    columns = k.shape[-2] if v is None else shape_of_numbers(v.shape, options.value_kind)[-1]
    if options.query_starts is not None:
        return [*q.shape[:-1], columns]
    inputs = [x for x in (q, k, v) if x is not None]
    heads = [x.shape[-3] for x in inputs if x.dim() > 2]
    while len(heads) > 1 and heads[0] == 1:
        heads.pop(0)
    batches = [x.shape[:-3] for x in inputs]
    batch = batches[0] if all(x == batches[0] for x in batches) else torch.broadcast_shapes(*batches)
    return [*batch, *heads[:1], q.shape[-2] if rows is None else rows.shape[0], columns]


def _with_rank(x: Any, axes: int, batch_axes: int) -> Any:
    """`x` has `axes` after the batch. It may have more leading axes of size 1 than the scores, or fewer."""
    most = batch_axes + axes
    fewest = most if axes == 3 else axes
    if x is None or fewest <= x.dim() <= most:
        return x
    return x.reshape(x.shape[x.dim() - most :] if x.dim() > most else (*[1] * (fewest - x.dim()), *x.shape))


class Call:
    """Checked arguments, in which q has the whole batch and all the heads, and no option has more axes than that."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None) -> None:
        self.shape = output_shape(q, k, v, options, rows)
        #: The batch and the heads.
        self.heads = self.shape[:-2] or [1]
        batch_axes = len(self.heads) - 1
        self.rows, self.queries, self.keys = rows, q.shape[-2], k.shape[-2]
        self.q = q.expand(*self.heads, -1, -1)
        self.k, self.v = _with_rank(k, 3, batch_axes), _with_rank(v, 3, batch_axes)
        arrays = {name: _with_rank(x, len(TABLE[name].axes), batch_axes) for name, x in arrays_of(options).items()}
        if not self.keys > 0:
            arrays["segments"] = arrays["alibi"] = None
        self.options = options._replace(
            **arrays,
            right=0 if options.causal else options.right,
            scale=max(q.shape[-1], 1) ** -0.5 if options.scale is None else options.scale,
        )
        if options.key_lengths is not None:  # What lies past them must not even be multiplied by 0.
            real = torch.arange(self.keys, device=q.device)[:, None] < self.options.key_lengths[..., None, None, None]
            self.k, self.v = self.k.where(real, 0), None if v is None else self.v.where(real, 0)

    def blocks(self, most_pairs: int) -> Iterator[Block]:
        """Each has about `most_pairs` pairs of a query and a key. A tracer gets one, so that lengths stay symbolic."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            yield WHOLE
            return
        count, step = self.shape[-2], max(most_pairs // max(self.keys, 1), _FEWEST_ROWS)
        left, right, offset = self.options.left, self.options.right, self.options.offset or 0
        for first in range(0, max(count, 1), step):
            end, keys = min(first + step, count), slice(0, self.keys)
            if self.rows is None and self.options.offsets is None and self.keys > 0:
                low = 0 if left is None else min(max(first + offset - left, 0), self.keys - 1)
                keys = slice(low, self.keys if right is None else min(max(end + offset + right, low + 1), self.keys))
            yield Block(slice(first, end), keys)

    def with_rows(self, result: Tensor | None, block: Block, part: Tensor) -> Tensor:
        """Puts a block's part in its place. Parts kept until the end would pin the holes that temporaries leave."""
        if block is WHOLE or part.shape[-2] == self.shape[-2]:
            return part
        result = part.new_empty((*part.shape[:-2], self.shape[-2], part.shape[-1])) if result is None else result
        result[..., block.rows, :] = part
        return result

    def queries_of(self, x: Tensor, block: Block) -> Tensor:
        """The block's part of something with a row for each query."""
        return x[..., block.rows, :] if self.rows is None else x.index_select(-2, self.rows[block.rows])

    def pairs_of(self, x: Tensor, block: Block) -> Tensor:
        """The block's part of a mask or bias."""
        if block is WHOLE and self.rows is None:
            return x
        x = x if x.shape[-1] == 1 else x[..., block.keys]
        return x if x.shape[-2] == 1 else self.queries_of(x, block)

    def indices(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        """The queries and their positions as columns, and the keys as a row."""
        query = self.queries_of(torch.arange(self.queries, device=self.q.device)[:, None], block)
        offsets = self.options.offsets
        position = query + ((self.options.offset or 0) if offsets is None else offsets[..., None, None, None])
        return query, position, torch.arange(self.keys, device=self.q.device)[block.keys]

    def sides(self, block: Block) -> tuple[int | None, int | None]:
        """Those of the window that hide anything in the block."""
        left, right = self.options.left, self.options.right
        if block is WHOLE or self.rows is not None or self.options.offsets is not None:
            return left, right
        first, last = (row + (self.options.offset or 0) for row in (block.rows.start, block.rows.stop - 1))
        return (
            None if left is None or last - left <= block.keys.start else left,
            None if right is None or first + right >= block.keys.stop - 1 else right,
        )

    def visible(self, block: Block) -> Tensor | None:
        """What the mask and the positions leave, or None for everything."""
        options, (left, right) = self.options, self.sides(block)
        visible = None if options.mask is None else self.pairs_of(options.mask, block)
        if left is None and right is None and options.key_lengths is None and options.segments is None:
            return visible
        _, position, key = self.indices(block)
        conditions = []
        if right is not None:
            conditions.append(key <= position + min(right, 2**61))
        if left is not None:
            conditions.append(key >= position - min(left, 2**61))
        if options.key_lengths is not None:
            conditions.append(key < options.key_lengths[..., None, None, None])
        if options.segments is not None:
            ids, inside = options.segments[..., None, None, :], position.clamp(0, self.keys - 1)
            shape = torch.broadcast_shapes(ids.shape[:-1], inside.shape[:-1])
            own = ids.expand(*shape, -1).gather(-1, inside.expand(*shape, 1))
            conditions.append((ids[..., block.keys] == own) & (inside == position))
        for condition in conditions:
            visible = condition if visible is None else visible & condition
        return visible
