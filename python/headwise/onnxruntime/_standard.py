"""The standard's Attention operator, and what the other fused operators share with it."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ._graph import BOOL, FLOAT, Builder, Input, LeaveAloneError, argument, is_used, optional_argument, setting
from ._masks import read_bias, read_mask, up_to_diagonal
from ._node import Attention, Replacements, float_type
from ._operands import Operand, rank_of
from ._shapes import are_equal, shape_of
from ._terms import MINUS_INFINITY, ZERO, Leaf, Term, added, applied

HEADS_FIRST, TOKENS_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)
#: From this opset on, ONNX Runtime has no kernel for Attention, and runs the body that the standard gives.
_RUN_AS_FUNCTION = 25


def refuse_the_rest(node: ir.Node, inputs: int, outputs: int, settings: Collection[str]) -> None:
    """Whatever is past these, and so whatever a later version adds, must be unused."""
    for index in range(inputs, len(node.inputs)):
        if node.inputs[index] is not None:
            raise LeaveAloneError(f"it has an input number {index}, which Headwise does not take")
    if any(map(is_used, node.outputs[outputs:])):
        raise LeaveAloneError("its scores or weights are used elsewhere")
    for name in node.attributes.keys() - set(settings):
        if setting(node, name) not in (0, "NONE"):
            raise LeaveAloneError(f"it sets {name}, which Headwise does not take")


def split_heads(build: Builder, tokens: ir.Value, heads: int) -> Operand:
    """From [batch, length, heads · size]."""
    size = build.unsqueeze(build("Div", build.size(tokens, 2), heads), 0)
    return Operand(build("Reshape", tokens, build("Concat", [0, 0, heads], size, axis=0)), TOKENS_FIRST)


def with_heads_joined(build: Builder, attention: Attention) -> ir.Value:
    output = attention.emit(build, TOKENS_FIRST)
    # A size of -1 cannot be worked out for an empty batch.
    width = build("Mul", build.size(attention.q.value, attention.q.axes[-3]), build.size(attention.v.value, -1))
    joined = build("Reshape", output, build("Concat", [0, 0], build.unsqueeze(width, 0), axis=0))
    joined.dtype = attention.kind
    return joined


def heads_first(build: Builder, operand: Operand) -> ir.Value:
    return operand.value if operand.axes == HEADS_FIRST else build("Transpose", operand.value, perm=operand.axes)


def after_past(build: Builder, past: ir.Value | None, new: Operand) -> Operand:
    return new if past is None else Operand(build("Concat", past, heads_first(build, new), axis=2), HEADS_FIRST)


def presents(build: Builder, node: ir.Node, k: Operand, v: Operand) -> Replacements:
    outputs = zip(node.outputs[1:], (k, v), strict=False)
    return [(output, heads_first(build, operand)) for output, operand in outputs if is_used(output)]


def length_of(build: Builder, operand: Operand) -> ir.Value:
    return build.size(operand.value, operand.axes[-2])


def scale_of(build: Builder, node: ir.Node, q: Operand) -> Input:
    return setting(node, "scale") or build("Reciprocal", build("Sqrt", build.cast(build.size(q.value, -1), FLOAT)))


def softcap_of(node: ir.Node) -> float | None:
    """ONNX Runtime's kernels take a negative one for none."""
    softcap: float = setting(node, "softcap", 0.0)
    return softcap if softcap > 0 else None


def hiding(seen: Term, hidden: Term = MINUS_INFINITY) -> Term:
    return applied("Where", seen, ZERO, hidden)


def shorter_than(build: Builder, keys: ir.Value, lengths: ir.Value) -> Term:
    """`lengths` is [batch]."""
    return Leaf(build("Less", build.count_to(keys), build.unsqueeze(lengths, 1, 2, 3)))


def rewrite_standard(build: Builder, node: ir.Node) -> Replacements:
    known = ("is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode")
    refuse_the_rest(node, 7, 3, (*known, "softmax_precision", "left_window_size", "right_window_size"))
    tensors = [argument(node, index) for index in range(3)]
    mask, past_keys, past_values, lengths = (optional_argument(node, index) for index in range(3, 7))
    kind = float_type(*tensors)
    if setting(node, "softmax_precision", FLOAT) not in (FLOAT, kind):
        raise LeaveAloneError("its softmax is not in float32")
    # ONNX Runtime refuses these settings, or gives them one meaning in its kernel and another in the function's body.
    if not setting(node, "scale", 1.0) > 0:
        raise LeaveAloneError("its scale is not positive")
    if build.opset >= _RUN_AS_FUNCTION and setting(node, "softcap", 0.0) < 0:
        raise LeaveAloneError("its soft cap is negative")
    is_joined = rank_of(tensors[0]) == 3
    q, k, v = (
        split_heads(build, tensor, setting(node, name)) if is_joined else Operand(tensor, HEADS_FIRST)
        for tensor, name in zip(tensors, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=True)
    )
    k, v = after_past(build, past_keys, k), after_past(build, past_values, v)
    attention = Attention(q, k, v, scale_of(build, node, q), softcap_of(node), is_zero_if_hidden=True, kind=kind)
    queries, keys = length_of(build, q), length_of(build, k)
    if mask is not None:
        if mask.dtype not in (BOOL, kind):
            raise LeaveAloneError("its mask is neither boolean nor of its own type")
        term = (read_mask if mask.dtype == BOOL else read_bias)(build, mask)
        if build.opset >= 24 and not are_equal((shape_of(mask) or [None])[-1:], [k.size(-2)]):
            # It may be shorter than the keys, and then hides the rest. That holds even for a width of 1.
            term = Leaf(mask if mask.dtype == BOOL else build.cast(mask, FLOAT))
            keys = attention.key_count = build.size(mask, -1)
        if mask.dtype != BOOL and build.opset < _RUN_AS_FUNCTION:
            # The kernel counts the lowest float as hiding, so a row of them gives zeros.
            lowest = np.float32(np.finfo(kind.numpy()).min)
            term = applied("Where", applied("Equal", term, lowest), MINUS_INFINITY, term)
        attention.bias = hiding(term) if mask.dtype == BOOL else term
    offset: ir.Value | int = 0 if past_keys is None else build.size(past_keys, 2)
    if lengths is not None:
        offset = build.unsqueeze(build("Sub", lengths, queries), 1, 2, 3)
        attention.bias = added(attention.bias, hiding(shorter_than(build, keys, lengths)))
    right = 0 if setting(node, "is_causal") == 1 else setting(node, "right_window_size", -1)
    if right >= 0:
        attention.bias = added(
            attention.bias, hiding(up_to_diagonal(build, queries, keys, build("Add", offset, right)))
        )
    if (left := setting(node, "left_window_size", -1)) >= 0:
        too_early = up_to_diagonal(build, queries, keys, build("Sub", offset, left + 1))
        attention.bias = added(attention.bias, hiding(applied("Not", too_early)))
    output = node.outputs[0]
    replaced = [(output, with_heads_joined(build, attention))] if is_joined else attention.replace(build, output)
    return replaced + presents(build, node, k, v)
