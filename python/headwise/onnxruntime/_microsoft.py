"""The fused attention operators of the domain com.microsoft."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ._graph import (
    FLOAT,
    FLOAT16,
    INT64,
    MICROSOFT,
    Builder,
    Input,
    LeaveAloneError,
    argument,
    is_used,
    optional_argument,
    setting,
)
from ._masks import up_to_diagonal
from ._node import DOMAIN, Attention, Replacements, float_type
from ._operands import Operand, rank_of
from ._shapes import is_one_number, shape_of
from ._standard import (
    HEADS_FIRST,
    after_past,
    heads_first,
    hiding,
    length_of,
    presents,
    refuse_the_rest,
    scale_of,
    shorter_than,
    softcap_of,
    split_heads,
    with_heads_joined,
)
from ._terms import LOWEST, Leaf, Term, added, applied

_MULTI_HEAD_SETTINGS = ("num_heads", "scale", "mask_filter_value", "unidirectional")


def _fixed_size(value: ir.Value, axis: int, what: str) -> int:
    size = (shape_of(value) or [None] * 8)[axis]
    if not isinstance(size, int):
        raise LeaveAloneError(f"{what} is unknown")
    return size


def _unpadded(build: Builder, mask: ir.Value, q: Operand, keys: ir.Value) -> Term:
    """The mask is ones and zeros for each key, or each sequence's end, which the starts may follow."""
    rank, mask = rank_of(mask), build.cast(mask, INT64)
    if rank in (2, 3):
        return Leaf(build.unsqueeze(build("Greater", mask, 0), *range(1, 5 - rank)))
    if rank != 1:
        raise LeaveAloneError("its mask has four axes")
    batch = build.unsqueeze(build.size(q.value, 0), 0)
    ends = build.slice(mask, 0, [0], batch)
    # Only a list twice as long as the batch has starts.
    has_starts = build.cast(build("Equal", build("Shape", mask), build("Mul", batch, 2)), INT64)
    starts = build("Mul", build.slice(mask, 0, build("Neg", batch), build("Shape", mask)), has_starts)
    return applied("And", shorter_than(build, keys, ends), applied("Not", shorter_than(build, keys, starts)))


def _multi_head(
    build: Builder,
    node: ir.Node,
    operands: Sequence[Operand],
    mask: ir.Value | None,
    given: ir.Value | None,
    past: ir.Value | int,
    kind: ir.DataType,
) -> ir.Value:
    """`given` is the node's bias, and `past` the length of its cache."""
    q, k, v = operands
    queries, keys = length_of(build, q), length_of(build, k)
    bias: Term | None = None
    if mask is not None:
        bias = hiding(_unpadded(build, mask, q, keys), np.float32(setting(node, "mask_filter_value", -10000.0)))
    if setting(node, "unidirectional") == 1:
        # ONNX Runtime does not apply it to a lone query.
        diagonal = build("Where", build("Greater", queries, 1), past, keys)
        bias = applied(
            "Where", up_to_diagonal(build, queries, keys, diagonal), np.float32(0) if bias is None else bias, LOWEST
        )
    if given is not None:
        bias = added(bias, Leaf(build.cast(given, FLOAT)))
    return with_heads_joined(build, Attention(q, k, v, scale_of(build, node, q), bias=bias, kind=kind))


def _after_projections(
    build: Builder,
    node: ir.Node,
    tensors: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None,
    kind: ir.DataType,
) -> Replacements:
    q, k, v = (split_heads(build, tensor, setting(node, "num_heads")) for tensor in tensors)
    if past is not None:
        k, v = after_past(build, build("Gather", past, 0), k), after_past(build, build("Gather", past, 1), v)
    output = _multi_head(build, node, (q, k, v), mask, bias, 0 if past is None else build.size(past, 3), kind)
    replaced = [(node.outputs[0], output)]
    if len(node.outputs) > 1 and is_used(node.outputs[1]):
        halves = (build.unsqueeze(heads_first(build, operand), 0) for operand in (k, v))
        replaced.append((node.outputs[1], build("Concat", *halves, axis=0)))
    return replaced


def _columns(node: ir.Node) -> list[tuple[list[int], list[int]]]:
    """Where those of q, k and v begin and end in the weights."""
    widths = (
        setting(node, "qkv_hidden_sizes") or [_fixed_size(argument(node, 1), 1, "the width of its weights") // 3] * 3
    )
    return [([end - width], [end]) for width, end in zip(widths, np.cumsum(widths).tolist(), strict=True)]


def rewrite_projected(build: Builder, node: ir.Node) -> Replacements:
    """`Attention`, which has its projections inside."""
    refuse_the_rest(node, 6, 2, (*_MULTI_HEAD_SETTINGS, "qkv_hidden_sizes"))
    tokens, weights = argument(node, 0), argument(node, 1)
    offsets, mask, past, bias = (optional_argument(node, index) for index in range(2, 6))
    kind, tensors = float_type(tokens, weights), []
    for columns in _columns(node):
        projected = build("MatMul", tokens, build.slice(weights, 1, *columns))
        tensors.append(projected if offsets is None else build("Add", projected, build.slice(offsets, 0, *columns)))
    return _after_projections(build, node, tensors, mask, bias, past, kind)


def rewrite_quantized(build: Builder, node: ir.Node) -> Replacements:
    """`QAttention`, which is `Attention` with its projections in 8 bits."""
    refuse_the_rest(node, 9, 2, _MULTI_HEAD_SETTINGS)
    tokens, weights, offsets, scale, weight_scales = (argument(node, index) for index in range(5))
    mask, zero, weight_zeros, past = (optional_argument(node, index) for index in range(5, 9))
    kind, tensors = float_type(offsets), []
    for columns in _columns(node):
        # The weights have one scale and zero point, or one for each column.
        scales, zeros, own_offsets = (
            value if value is None or is_one_number(value, 1) else build.slice(value, 0, *columns)
            for value in (weight_scales, weight_zeros, offsets)
        )
        inputs = (tokens, build.slice(weights, 1, *columns), scale, scales, zero, zeros, own_offsets)
        tensors.append(build("MatMulIntegerToFloat", *inputs, domain=MICROSOFT))
    return _after_projections(build, node, tensors, mask, None, past, kind)


def rewrite_multi_head(build: Builder, node: ir.Node) -> Replacements:
    refuse_the_rest(node, 8, 3, _MULTI_HEAD_SETTINGS)
    tensors = [argument(node, index) for index in range(3)]
    offsets, mask, bias, past_keys, past_values = (optional_argument(node, index) for index in range(3, 8))
    kind = float_type(*tensors)
    width = build.unsqueeze(build.size(tensors[0], 2), 0)
    edges: list[Input] = [[0], width, build("Mul", width, 2), [np.iinfo(np.int64).max]]
    operands = []
    for index, tensor in enumerate(tensors):
        if index > 0 and rank_of(tensor) == 4:  # Cross-attention's, which have their offsets already.
            operands.append(Operand(tensor, HEADS_FIRST))
            continue
        shifted = (
            tensor if offsets is None else build("Add", tensor, build.slice(offsets, 0, *edges[index : index + 2]))
        )
        operands.append(split_heads(build, shifted, setting(node, "num_heads")))
    q, k, v = operands[0], after_past(build, past_keys, operands[1]), after_past(build, past_values, operands[2])
    output = _multi_head(build, node, (q, k, v), mask, bias, 0 if past_keys is None else build.size(past_keys, 2), kind)
    return [(node.outputs[0], output), *presents(build, node, k, v)]


def _unpack(build: Builder, node: ir.Node, heads: int, key_heads: int) -> list[ir.Value]:
    """q, k and v, which may all be in the first input."""
    if optional_argument(node, 1) is not None:
        return [argument(node, index) for index in range(3)]
    packed = argument(node, 0)
    size = build.unsqueeze(build("Div", build.size(packed, 2), heads + 2 * key_heads), 0)
    edges = [build("Mul", size, count) for count in (0, heads, heads + key_heads, heads + 2 * key_heads)]
    return [build.slice(packed, 2, *edges[index : index + 2]) for index in range(3)]


def rewrite_grouped(build: Builder, node: ir.Node) -> Replacements:
    known = ("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved")
    refuse_the_rest(
        node, 12, 3, (*known, "smooth_softmax", "causal", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    )
    kind = float_type(*(value for value in node.inputs[:5] if value is not None))
    append = "HalfAppend" if kind == FLOAT16 else "Append"
    heads, key_heads = setting(node, "num_heads"), setting(node, "kv_num_heads")
    tensors = _unpack(build, node, heads, key_heads)
    queries = build.size(argument(node, 0), 1)
    lengths = build("Add", build("Reshape", build.cast(argument(node, 5), INT64), [-1]), 1)
    keys = build("Reshape", build.cast(argument(node, 6), INT64), np.zeros(0, np.int64))
    # The first prompt is padded on the right. Later tokens stand at the end of their sequences.
    is_first = build("Equal", queries, keys)
    starts = build("Where", is_first, 0, build("Sub", lengths, queries))
    # A layer that shares another's cache brings no keys, and all of the cache stays. Append refuses any other count.
    added_keys = build.size(tensors[1], 1)
    kept = build("Where", build("Equal", added_keys, 0), lengths, -1)
    kept = build("Where", build("Equal", added_keys, queries), starts, kept)
    if setting(node, "do_rotary") == 1:
        cosines, steps = argument(node, 7), build.count_to(queries)
        positions = build("Add", build.unsqueeze(starts, 1), steps)
        if (given := optional_argument(node, 9)) is not None:
            first = build.slice(build("Reshape", given, [-1]), 0, [0], [1])
            positions = build("Where", is_first, build("Add", positions, first), given)
        settings = {"interleaved": setting(node, "rotary_interleaved", 0), "domain": MICROSOFT}
        settings["rotary_embedding_dim"] = 2 * _fixed_size(cosines, 1, "the width of its rotary tables")
        of_keys = build.slice(positions, 1, [0], build.unsqueeze(added_keys, 0))
        for index, (count, own) in enumerate(((heads, positions), (key_heads, of_keys))):
            tables = (cosines, argument(node, 8))
            tensors[index] = build("RotaryEmbedding", tensors[index], own, *tables, num_heads=count, **settings)
    q = split_heads(build, tensors[0], heads)
    k, v = (
        Operand(
            build(append, split_heads(build, tensor, key_heads).value, kept, keys, past, domain=DOMAIN), HEADS_FIRST
        )
        for tensor, past in zip(tensors[1:], (optional_argument(node, 3), optional_argument(node, 4)), strict=True)
    )
    # Each sequence's own length counts, even where the total is given as less.
    keys = build("ReduceMax", build("Concat", lengths, build.unsqueeze(keys, 0), axis=0), keepdims=0)
    sinks: Input = 0.0 if setting(node, "smooth_softmax") == 1 else None
    if (given := optional_argument(node, 11)) is not None:
        sinks = build.cast(given, FLOAT)
    scale, softcap = scale_of(build, node, q), softcap_of(node)
    seen, offset = shorter_than(build, keys, lengths), build.unsqueeze(starts, 1, 2, 3)
    if setting(node, "causal", 1):
        seen = applied("And", seen, up_to_diagonal(build, queries, keys, offset))
    if (window := setting(node, "local_window_size", -1)) >= 0:
        if softcap is not None or sinks is not None:
            # With these, ONNX Runtime gives a prompt's padding the window of its last token.
            last = build("Sub", build.unsqueeze(lengths, 1, 2, 3), 1)
            to_last = build("Sub", last, build.unsqueeze(build.count_to(queries), 1))
            offset = build("Where", build("Less", to_last, offset), to_last, offset)
        seen = applied("And", seen, applied("Not", up_to_diagonal(build, queries, keys, build("Sub", offset, window))))
    bias = hiding(seen)
    if (given := optional_argument(node, 10)) is not None:
        bias = added(bias, Leaf(build.slice(build.cast(given, FLOAT), 3, [0], build.unsqueeze(keys, 0))))
    attention = Attention(q, k, v, scale, softcap, bias, sinks, key_count=keys, is_zero_if_hidden=True, kind=kind)
    attention.has_half_cache = kind == FLOAT16
    return [(node.outputs[0], with_heads_joined(build, attention)), *presents(build, node, k, v)]
