"""The contract in PyTorch's own operations, a block of queries at a time, so that memory stays linear.

Everything here can be differentiated again, in either mode, and traced into standard operators.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...._engine.options import Options
from ... import _compat
from ..._tensors import has_autocast
from .blocks import Block, Call
from .dropout import kept_by_dropout

#: The scores of a block, over all its heads. The backward pass holds about eight arrays of this size.
MOST_SCORES = 1 << 21


def most_pairs(call: Call) -> int:
    """A GPU needs larger blocks to hide the launch of its kernels."""
    return MOST_SCORES * (1 if call.q.is_cpu else 4) // max(math.prod(call.heads), 1)


class _Softmax(NamedTuple):
    weights: Tensor
    #: What dropout multiplies each weight by.
    dropout: Tensor | None
    #: Columns.
    lse: Tensor | None
    sink_weight: Tensor | None
    #: The scores over the soft cap.
    capped: Tensor | None


def _by_key_head(x: Tensor, shared: Tensor) -> Tensor:
    """The query heads that share a head of `shared`, one below the other, so that it need not be repeated."""
    heads = shared.shape[-3]
    return x.reshape(*x.shape[:-3], heads, x.shape[-3] // max(heads, 1) * x.shape[-2], x.shape[-1])


def times(x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared`, where `shared` may have fewer heads than `x`."""
    return (_by_key_head(x, shared) @ shared).reshape(*x.shape[:-1], shared.shape[-1])


def _widened(x: Any, q: Tensor) -> Any:
    """In the type that sums are kept in."""
    return None if x is None else x.to(torch.float64 if q.dtype == torch.float64 else torch.float32)


class _Pass:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None) -> None:
        self.call = call = Call(q, k, v, options, rows)
        self.k, self.v = _widened(call.k, q), _widened(call.v, q)

    def blocks(self) -> Iterator[Block]:
        return self.call.blocks(most_pairs(self.call))

    def queries(self, block: Block) -> Tensor:
        scaled: Tensor = _widened(self.call.queries_of(self.call.q, block), self.k) * self.call.options.scale
        return scaled

    def softmax(self, block: Block, want_lse: bool) -> _Softmax:
        """The block's weights, `[..., heads, rows, keys]`. Cap, bias, ALiBi, masks and sinks apply in turn."""
        call, options = self.call, self.call.options
        scores = times(self.queries(block), self.k[..., block.keys, :].transpose(-1, -2))
        visible, capped, alibi_shift = call.visible(block), None, None
        if options.softcap is not None:
            capped = torch.tanh(scores / options.softcap)
            scores = capped * options.softcap
        if options.bias is not None:
            bias = call.pairs_of(options.bias, block)
            visible = bias != -math.inf if visible is None else visible & (bias != -math.inf)
            if bias.dtype.itemsize > scores.dtype.itemsize:  # A finite bias must not round to one that hides.
                limits = torch.finfo(scores.dtype)
                bias = bias.clamp(limits.min, limits.max).where(bias.isfinite(), bias)
            scores = scores + bias.to(scores.dtype)
        if options.alibi is not None:  # From the nearest key, so that a far position does not absorb the scores.
            _, position, key = call.indices(block)
            distance, slope = (position - key).abs(), options.alibi.to(scores.dtype)[..., None, None]
            nearest = (distance if visible is None else distance.where(visible, 2**42)).amin(-1, keepdim=True)
            scores, alibi_shift = scores - slope * (distance - nearest), -slope * nearest

        sees = None if visible is None else visible.any(-1, keepdim=True)
        if visible is not None and sees is not None:
            scores = scores.where(visible, torch.zeros_like(sees, dtype=scores.dtype).masked_fill(sees, -math.inf))
        weights = scores.softmax(-1)
        if sees is not None:
            weights = weights * sees
        lse = sink_weight = None
        if want_lse or options.sinks is not None:
            lse = scores.logsumexp(-1, keepdim=True)
            lse = lse if alibi_shift is None else lse + alibi_shift
            lse = lse if sees is None else lse.where(sees, -math.inf)
        if lse is not None and options.sinks is not None:
            sinks = options.sinks.to(scores.dtype)[..., None, None].expand_as(lse)
            log_odds = (lse - sinks).where(sinks != -math.inf, math.inf)
            weights, sink_weight = weights * log_odds.sigmoid(), (-log_odds).sigmoid()
            lse = torch.stack([lse, sinks]).logsumexp(0)
        return _Softmax(weights, self._dropout(block, weights), lse, sink_weight, capped)

    def _dropout(self, block: Block, weights: Tensor) -> Tensor | None:
        rate, seed = self.call.options.dropout, self.call.options.seed
        if not rate > 0:
            return None
        if seed is None:
            return functional.dropout(torch.ones_like(weights), rate)
        query, _, key = self.call.indices(block)
        kept = kept_by_dropout(seed, rate, self.call.heads, query, key)
        return kept.to(weights.dtype) * (1 / (1 - rate) if rate < 1 else 0)

    def forward(self, block: Block, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        softmax = self.softmax(block, want_lse)
        output = softmax.weights if softmax.dropout is None else softmax.weights * softmax.dropout
        if self.v is not None:
            output = times(output, self.v[..., block.keys, :])
        elif block.keys.stop is not None:
            output = functional.pad(output, (block.keys.start, self.call.keys - block.keys.stop))
        return output.to(self.call.q.dtype), softmax.lse if want_lse else None


def _without_autocast(q: Tensor) -> Any:
    """Sums are kept in float32, whatever the caller's products are."""
    return torch.autocast(q.device.type if has_autocast(q.device.type) else "cpu", enabled=False)


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """As a route, on checked arguments. If autograd records it, it keeps every block's weights."""
    with _without_autocast(q):
        work = _Pass(q, k, v, options, rows)
        output = lse = None
        for block in work.blocks():
            part, part_lse = work.forward(block, want_lse)
            output = work.call.with_rows(output, block, part)
            lse = None if part_lse is None else work.call.with_rows(lse, block, part_lse)
    assert output is not None
    lse = None if lse is None else lse[..., 0]
    has_heads = len(work.call.shape) > 2
    return output if has_heads else output[0], lse if has_heads or lse is None else lse[0]


def _add(total: Tensor | None, shape: Sequence[int], part: Tensor, rows: slice | Tensor, columns: slice) -> Tensor:
    """Adds a block's part to a gradient, summed along the axes in which that is broadcast."""
    part = part.sum_to_size(*shape[:-2], *(1 if shape[axis] == 1 else part.shape[axis] for axis in (-2, -1)))
    total = part.new_zeros(shape) if total is None else total
    target = total if shape[-1] == 1 else total[..., columns]
    if shape[-2] == 1:
        target += part
    elif isinstance(rows, slice):
        target[..., rows, :].add_(part)
    else:
        target.index_add_(-2, rows, part)
    return total


def _add_product(total: Tensor | None, shape: Sequence[int], left: Tensor, right: Tensor, keys: slice) -> Tensor:
    """Adds leftᵀ·right to dk or dv. The product is as large as those, so it is not built where that can be helped."""
    is_transformed = torch.is_grad_enabled() or _compat.is_transformed()
    if total is None or left.shape[:-2] != total.shape[:-2] or is_transformed:
        return _add(total, shape, left.mT @ right, keys, slice(None))
    left, right, target = (x.flatten(0, -3) for x in (left, right, total))
    target[:, keys].baddbmm_(left.mT, right)
    return total


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    options: Options,
    rows: Tensor | None,
    output_gradient: Tensor,
    lse_gradient: Tensor | None,
    wanted: Sequence[bool],
    only: Block | None = None,
) -> list[Tensor | None]:
    """For q, k, v, the bias and the sinks, with the weights computed again. `only` gives one block's share."""
    arguments = (q, k, v, options.bias, options.sinks)
    with _without_autocast(q):
        work = _Pass(q, k, v, options, rows)
        call, rank = work.call, work.call.q.dim()
        sinks = None if call.options.sinks is None else call.options.sinks[..., None, None]
        shapes = [x if x is None else (*[1] * (rank - x.dim()), *x.shape) for x in (q, k, v, call.options.bias, sinks)]
        upstream = output_gradient.reshape(*call.heads, *call.shape[-2:])
        dlse = None if lse_gradient is None else lse_gradient.reshape(*call.heads, call.shape[-2], 1)
        # A hidden key's dS is 0, and 0·NaN must not reach dq. A visible one has made its dS NaN already.
        finite_keys = work.k.nan_to_num(0, 0, 0) if wanted[0] else None
        totals: list[Tensor | None] = [None] * 5
        for block in work.blocks() if only is None else [only]:
            queries = block.rows if rows is None else rows[block.rows]
            for index, part, right in _block_gradients(work, block, upstream, dlse, finite_keys, wanted):
                total, shape = totals[index], shapes[index] or ()
                if right is None:
                    totals[index] = _add(total, shape, part, queries, block.keys if index == 3 else slice(None))
                else:
                    totals[index] = _add_product(total, shape, part, right, block.keys)
    return [
        None if x is None or like is None else x.reshape(like.shape).to(like.dtype)
        for x, like in zip(totals, arguments, strict=True)
    ]


def _block_gradients(
    work: _Pass, block: Block, upstream: Tensor, dlse: Tensor | None, finite_keys: Tensor | None, wanted: Sequence[bool]
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """dS = P·(dP − delta), where delta = Σ P·dP − dlse. The parts of dk and dv come as their two factors."""
    softmax = work.softmax(block, False)
    weights, dropout = softmax.weights, softmax.dropout
    gradient = _widened(upstream[..., block.rows, :], work.k)
    if work.v is None:
        gradient = gradient[..., block.keys]
    else:
        if wanted[2]:
            kept = weights if dropout is None else weights * dropout
            yield 2, _by_key_head(kept, work.v), _by_key_head(gradient, work.v)
        gradient = times(gradient, work.v[..., block.keys, :].mT)
    gradient = gradient if dropout is None else gradient * dropout
    delta = (weights * gradient).sum(-1, keepdim=True)
    delta = delta if dlse is None else delta - dlse[..., block.rows, :]
    gradient = weights * (gradient - delta)
    if wanted[4] and softmax.sink_weight is not None:
        yield 4, -softmax.sink_weight * delta, None
    if wanted[3] and work.call.options.bias is not None:
        yield 3, gradient, None
    if softmax.capped is not None:
        gradient = gradient * (1 - softmax.capped**2).nan_to_num()
    if finite_keys is not None:
        yield 0, times(gradient, finite_keys[..., block.keys, :]) * (work.call.options.scale or 0.0), None
    if wanted[1]:
        yield 1, _by_key_head(gradient, work.k), _by_key_head(work.queries(block), work.k)


def second_gradients(
    inputs: Sequence[Tensor | None], options: Options, rows: Tensor | None, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of `gradients`. `inputs` are q, k, v, the bias, the sinks and the two upstream gradients."""
    given = {str(index): x for index, x in enumerate(inputs) if x is not None}
    wanted = [x is not None for x in cotangents]

    def share(tensors: dict[str, Any], block: Block) -> list[Tensor]:
        q, k, v, bias, sinks, output_gradient, lse_gradient = (tensors.get(str(index)) for index in range(7))
        assert q is not None and k is not None and output_gradient is not None
        own = options._replace(bias=bias, sinks=sinks)
        return [x for x in gradients(q, k, v, own, rows, output_gradient, lse_gradient, wanted, block) if x is not None]

    totals: dict[str, Tensor] = {}
    for block in _Pass(given["0"], given["1"], inputs[2], options, rows).blocks() if any(wanted) else ():
        pull_back = torch.func.vjp(lambda tensors, block=block: share(tensors, block), given)[1]
        for name, part in pull_back([x for x in cotangents if x is not None])[0].items():
            totals[name] = totals[name] + part if name in totals else part
    return [totals.get(str(index)) for index in range(7)]
