"""The whole contract in PyTorch's own operations, for other devices, exporters and the higher derivatives.

This file dequantizes keys and values whole, and takes ragged sequences one by one. `chunks.py` does the arithmetic.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._engine.options import Options
from ... import _compat
from ..._checks import check_call
from ..._tensors import seeded
from . import chunks
from .formats import dequantized


def _as_numbers(k: Any, v: Any, options: Options) -> tuple[Any, Any, Options]:
    """k and v dequantized, and the options without their kinds."""
    plain = options._replace(key_kind=None, value_kind=None)
    return dequantized(k, options.key_kind), dequantized(v, options.value_kind), plain


class _Sequence(NamedTuple):
    """One sequence of a ragged call."""

    number: int
    queries: slice
    #: In its pages, if it has any.
    keys: slice
    pages: Tensor | None
    #: As for the sequence alone.
    options: Options

    def of_queries(self, x: Any) -> Any:
        return None if x is None else x[self.queries].transpose(0, 1)

    def of_keys(self, x: Any) -> Any:
        if x is None:
            return None
        return (x if self.pages is None else x[self.pages].flatten(0, 1))[self.keys].transpose(0, 1)

    def parts(self, tensors: Sequence[Any]) -> list[Any]:
        """Its views of q, k, v, the bias, the sinks and any upstream gradients. A ragged call has no bias."""
        q, k, v, _, sinks, *upstream = tensors
        inputs = [self.of_queries(q), self.of_keys(k), self.of_keys(v), None, _own_heads(sinks, self.number)]
        return [*inputs, *map(self.of_queries, upstream)]

    def add_gradients(self, totals: Sequence[Any], own: Sequence[Any]) -> None:
        for total, gradient in zip(self.parts(totals), own, strict=True):
            if total is not None and gradient is not None:
                total.add_(gradient)


def _own_heads(x: Any, sequence: int) -> Any:
    """Of slopes or sinks."""
    if x is None or x.dim() < 2:
        return x
    rows = x.reshape(x.shape[-2:])
    return rows[sequence if len(rows) > 1 else 0]


def _sequences(k: Tensor, options: Options) -> Iterator[_Sequence]:
    """Those of a ragged call. Reading the starts waits for the device."""
    query_starts = options.query_starts.tolist()
    key_starts = query_starts if options.key_starts is None else options.key_starts.tolist()
    lengths = None if options.key_lengths is None else options.key_lengths.tolist()
    shared = options._replace(query_starts=None, key_starts=None, block_table=None, key_lengths=None)
    for index, (first, end) in enumerate(itertools.pairwise(query_starts)):
        length = key_starts[index + 1] - key_starts[index] if lengths is None else lengths[index]
        first_key, pages = key_starts[index], None
        if options.block_table is not None:
            first_key, pages = 0, options.block_table[index, : -(-length // max(k.shape[1], 1))]
        own = shared._replace(
            offset=length - (end - first),
            alibi=_own_heads(options.alibi, index),
            sinks=_own_heads(options.sinks, index),
            seed=None if options.seed is None else options.seed.long() + (index << 32),
        )
        yield _Sequence(index, slice(first, end), slice(first_key, first_key + length), pages, own)


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """As `chunks.attend`."""
    if options.query_starts is None:
        return chunks.attend(q, *_as_numbers(k, v, options), want_lse, rows)
    assert v is not None
    no_values = dequantized(v[:0], options.value_kind)
    outputs = [q.new_empty((q.shape[1], 0, no_values.shape[-1]))]
    lses = [q.new_empty((q.shape[1], 0), dtype=torch.promote_types(q.dtype, torch.float32))]
    for one in _sequences(k, options):
        output, lse = attend(one.of_queries(q), one.of_keys(k), one.of_keys(v), one.options, want_lse)
        outputs.append(output)
        lses += [] if lse is None else [lse]
    return torch.cat(outputs, 1).transpose(0, 1), torch.cat(lses, 1).T.contiguous() if want_lse else None


def checked_attend(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None
) -> Any:
    """The route. An exported program draws its dropout with a standard operator, and so gets no seed."""
    check_call(q, k, v, options, rows)
    is_exported = _compat.is_exporting_to_onnx() or _compat.is_exporting()
    return attend(q, k, v, options if is_exported else seeded(options, q), want_lse, rows)


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    options: Options,
    rows: Tensor | None,
    output_gradient: Tensor,
    lse_gradient: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """As `chunks.gradients`."""
    if options.query_starts is None:
        return chunks.gradients(q, *_as_numbers(k, v, options), rows, output_gradient, lse_gradient, wanted)
    if options.block_table is not None:
        raise ValueError("block_table was given, but a call on pages has no gradients")
    arguments = zip((q, k, v, None, options.sinks), wanted, strict=True)
    totals = [x.new_zeros(x.shape) if is_wanted and x is not None else None for x, is_wanted in arguments]
    for one in _sequences(k, options):
        inputs = one.of_queries(q), one.of_keys(k), one.of_keys(v), one.options, None
        upstream = one.of_queries(output_gradient), one.of_queries(lse_gradient)
        one.add_gradients(totals, gradients(*inputs, *upstream, wanted))
    return totals


def second_gradients(
    inputs: Sequence[Any], options: Options, rows: Tensor | None, cotangents: Sequence[Any]
) -> list[Tensor | None]:
    """As `chunks.second_gradients`."""
    q, k, v, *others = inputs
    has_gradient = [x is not None and x.is_floating_point() for x in inputs]
    if options.query_starts is None:
        k, v, plain = _as_numbers(k, v, options)
        results = chunks.second_gradients([q, k, v, *others], plain, rows, cotangents)
        return [x if kept else None for x, kept in zip(results, has_gradient, strict=True)]
    totals = [x.new_zeros(x.shape) if kept else None for x, kept in zip(inputs, has_gradient, strict=True)]
    for one in _sequences(k, options):
        one.add_gradients(totals, second_gradients(one.parts(inputs), one.options, None, one.parts(cotangents)))
    return totals
