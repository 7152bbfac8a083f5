"""The fused attention operators of the domain com.microsoft."""

import numpy as np
import onnx_ir as ir

from ._graph import INT64, MICROSOFT, Builder, Input, LeaveAloneError, argument, is_used, optional_argument, setting
from ._masks import up_to_diagonal
from ._node import DOMAIN, Attention, Replacements, require_float32
from ._operands import Operand, rank_of
from ._shapes import shape_of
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
    build: Builder, node: ir.Node, q: Operand, k: Operand, v: Operand, mask: ir.Value | None, past: ir.Value | int
) -> ir.Value:
    """Both operators that come here have their bias as input 5. `past` is the length of the cache."""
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
    if (given := optional_argument(node, 5)) is not None:
        bias = added(bias, Leaf(given))
    return with_heads_joined(build, Attention(q, k, v, scale_of(build, node, q), bias=bias))


def rewrite_projected(build: Builder, node: ir.Node) -> Replacements:
    """`Attention`, which has its projections inside."""
    refuse_the_rest(node, 6, 2, (*_MULTI_HEAD_SETTINGS, "qkv_hidden_sizes"))
    tokens, weights = argument(node, 0), argument(node, 1)
    offsets, mask, past = (optional_argument(node, index) for index in (2, 3, 4))
    require_float32(tokens, weights)
    widths = setting(node, "qkv_hidden_sizes") or [_fixed_size(weights, 1, "the width of its weights") // 3] * 3
    operands = []
    for width, end in zip(widths, np.cumsum(widths).tolist(), strict=True):
        projected = build("MatMul", tokens, build.slice(weights, 1, [end - width], [end]))
        if offsets is not None:
            projected = build("Add", projected, build.slice(offsets, 0, [end - width], [end]))
        operands.append(split_heads(build, projected, setting(node, "num_heads")))
    q, k, v = operands
    if past is not None:
        k, v = after_past(build, build("Gather", past, 0), k), after_past(build, build("Gather", past, 1), v)
    replaced = [(node.outputs[0], _multi_head(build, node, q, k, v, mask, 0 if past is None else build.size(past, 3)))]
    if len(node.outputs) > 1 and is_used(node.outputs[1]):
        halves = (build.unsqueeze(heads_first(build, operand), 0) for operand in (k, v))
        replaced.append((node.outputs[1], build("Concat", *halves, axis=0)))
    return replaced


def rewrite_multi_head(build: Builder, node: ir.Node) -> Replacements:
    refuse_the_rest(node, 8, 3, _MULTI_HEAD_SETTINGS)
    tensors = [argument(node, index) for index in range(3)]
    offsets, mask, _, past_keys, past_values = (optional_argument(node, index) for index in range(3, 8))
    require_float32(*tensors)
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
    output = _multi_head(build, node, q, k, v, mask, 0 if past_keys is None else build.size(past_keys, 2))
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
    require_float32(*(value for value in node.inputs[:5] if value is not None))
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
            build("Append", split_heads(build, tensor, key_heads).value, kept, keys, past, domain=DOMAIN), HEADS_FIRST
        )
        for tensor, past in zip(tensors[1:], (optional_argument(node, 3), optional_argument(node, 4)), strict=True)
    )
    # Each sequence's own length counts, even where the total is given as less.
    keys = build("ReduceMax", build("Concat", lengths, build.unsqueeze(keys, 0), axis=0), keepdims=0)
    sinks = optional_argument(node, 11) or (0.0 if setting(node, "smooth_softmax") == 1 else None)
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
        bias = added(bias, Leaf(build.slice(given, 3, [0], build.unsqueeze(keys, 0))))
    attention = Attention(q, k, v, scale, softcap, bias, sinks, key_count=keys, is_zero_if_hidden=True)
    return [(node.outputs[0], with_heads_joined(build, attention)), *presents(build, node, k, v)]
