"""Attention that is spelled out: a product, steps on its scores, a softmax, and another product."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ._graph import (
    FLOAT,
    FLOAT16,
    Builder,
    Input,
    LeaveAloneError,
    NotAttentionError,
    argument,
    constant,
    is_copy,
    number,
    only_user,
    setting,
)
from ._masks import read_bias, read_mask
from ._node import Attention, Replacements, float_type, times
from ._operands import Factor, Operand, rank_of, scaling, steps_back
from ._products import is_product, queries_and_keys, values_and_output_axes
from ._terms import LOWEST, ZERO, Leaf, Term, added, applied

_MOST_STEPS = 12
#: A score added to a number below the first is lost in it. One below the second gets no weight beside a real score.
_ABSORBING, _HIDING = -1e30, -1e4


@dataclass(frozen=True)
class _Scores:
    """softcap · tanh(scale · q·k / softcap) + bias"""

    q: Operand
    k: Operand
    scale: Input = 1.0
    softcap: Input = None
    bias: Term | None = None
    #: The highest number that a Where has put in the place of scores, which the bias stands for.
    filling: float | None = None


def _scaled(build: Builder, scores: _Scores, factor: Factor) -> _Scores:
    kind, value = factor
    if scores.filling is not None and not (scores.filling <= _ABSORBING and 1e-4 < (number(value) or 0) < 1e4):
        raise LeaveAloneError("its scores are scaled after a mask has replaced some")
    return replace(
        scores,
        scale=times(build, scores.scale, [factor]),
        softcap=None if scores.softcap is None else times(build, scores.softcap, [factor]),
        bias=None if scores.bias is None else applied(kind, scores.bias, Leaf(build.cast(value, FLOAT))),
    )


def _selected(build: Builder, scores: _Scores, node: ir.Node, side: int) -> _Scores:
    filler = read_bias(build, argument(node, 3 - side))
    if not isinstance(filler, np.floating) or not filler <= _HIDING:
        raise LeaveAloneError("a Where replaces its scores by something that does not hide them")
    if filler > _ABSORBING and scores.bias is not None:
        raise LeaveAloneError(f"it has a bias, and a mask that replaces scores by only {filler:g}")
    branches = [ZERO if scores.bias is None else scores.bias, filler if filler <= _ABSORBING else LOWEST]
    bias = applied("Where", read_mask(build, argument(node, 0)), *(branches if side == 1 else branches[::-1]))
    return replace(scores, bias=bias, filling=max(float(filler), scores.filling or -np.inf))


def _path_to_product(value: ir.Value, steps: int = _MOST_STEPS) -> list[tuple[ir.Node, int]] | None:
    """The nodes from the first product on, each with the input by which the scores enter it."""
    node = value.producer()
    if node is None or steps == 0:
        return None
    if is_product(node):
        return [(node, 0)]
    if node.domain != "":
        return None
    sides = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}.get(node.op_type, (0,))
    paths = (
        [*path, (node, side)]
        for side in sides
        if side < len(node.inputs) and node.inputs[side] and (path := _path_to_product(argument(node, side), steps - 1))
    )
    return min(paths, key=len, default=None)


def _is_cast(node: ir.Node, kind: ir.DataType) -> bool:
    return (node.domain, node.op_type, setting(node, "to")) == ("", "Cast", kind)


def _step(build: Builder, scores: _Scores, node: ir.Node, side: int, rank: int) -> _Scores:
    kind = node.op_type
    # A float16 model takes some steps in float32, as the operator takes them all.
    if is_copy(node) or _is_cast(node, FLOAT) or (scores.q.value.dtype == FLOAT16 and _is_cast(node, FLOAT16)):
        return scores
    if scores.filling is not None and scores.filling > _ABSORBING:
        raise LeaveAloneError(f"it goes on after a mask that replaces scores by only {scores.filling:g}")
    if (found := scaling(node, rank)) and found[0] is node.inputs[side]:
        return _scaled(build, scores, found[1])
    if kind in ("Add", "Sub"):
        term = read_bias(build, argument(node, 1 - side))
        return replace(scores, bias=added(scores.bias, term if kind == "Add" else applied("Neg", term)))
    if kind == "Where":
        return _selected(build, scores, node, side)
    if kind == "Tanh" and scores.softcap is None and scores.bias is None:
        return replace(scores, softcap=1.0)
    if (
        kind == "Max"
        and len(node.inputs) == 2
        and (floor := number(node.inputs[1 - side])) is not None
        and float(floor) <= _ABSORBING
    ):
        return scores if scores.bias is None else replace(scores, bias=applied("Max", scores.bias, np.float32(floor)))
    raise LeaveAloneError(f"its scores pass through a {kind} that Headwise cannot follow")


def _after_guard(weights: ir.Value) -> ir.Value | None:
    """Where(IsNaN(weights), 0, weights)"""
    users = {use.node.op_type: use.node for use in weights.uses() if use.node.domain == ""}
    if len(weights.uses()) != 2 or weights.is_graph_output() or users.keys() != {"IsNaN", "Where"}:
        return None
    choice = users["Where"]
    is_guard = only_user(users["IsNaN"].outputs[0]) is choice and choice.inputs[2] is weights
    return choice.outputs[0] if is_guard and number(choice.inputs[1]) == 0 else None


def _second_product(weights: ir.Value) -> tuple[ir.Node, ir.Value, bool]:
    """The node, its input of weights, and whether they were guarded."""
    is_guarded = False
    while True:
        if (guarded := _after_guard(weights)) is not None:
            weights, is_guarded = guarded, True
        elif (user := only_user(weights)) is None:
            raise LeaveAloneError("its weights are used elsewhere")
        elif is_copy(user) or _is_cast(user, FLOAT16):
            weights = user.outputs[0]
        elif is_product(user):
            return user, weights, is_guarded
        else:
            raise LeaveAloneError(f"its weights pass through a {user.op_type} that Headwise cannot follow")


def rewrite_chain(build: Builder, softmax: ir.Node) -> Replacements:
    path = _path_to_product(argument(softmax, 0))
    if path is None:
        raise NotAttentionError("no product comes before it")
    q, k = queries_and_keys(path[0][0])
    if constant(steps_back(k, "k")[-1].value) is not None:
        raise NotAttentionError("it follows a product with fixed weights")
    product, weights, is_guarded = _second_product(softmax.outputs[0])
    v, output_axes = values_and_output_axes(product, weights)
    kind = float_type(v.value, weights, softmax.outputs[0], q.value, k.value)
    axis = setting(softmax, "axis", -1 if build.opset >= 13 else 1)
    if axis != -1 and axis != rank_of(argument(softmax, 0)) - 1:
        raise NotAttentionError("it does not run along the keys")
    if not all(only_user(node.outputs[0]) for node, _ in path):
        raise LeaveAloneError("its scores are used elsewhere")
    scores = _Scores(q, k, setting(path[0][0], "alpha", 1.0))
    for node, side in path[1:]:
        scores = _step(build, scores, node, side, max(len(q.axes), len(k.axes)))
    attention = Attention(q, k, v, scores.scale, scores.softcap, scores.bias, is_guarded=is_guarded, kind=kind)
    return attention.replace(build, product.outputs[0], output_axes)
