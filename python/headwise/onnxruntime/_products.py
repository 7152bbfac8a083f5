"""The two products of attention, spelled as MatMul, as Einsum or as ONNX Runtime's FusedMatMul."""

import re

import onnx_ir as ir

from ._graph import MICROSOFT, LeaveAloneError, NotAttentionError, argument, setting
from ._operands import Operand, rank_of

_NOT_ATTENTIONS = "an Einsum beside it is not one of attention's products"


def is_product(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in (("", "MatMul"), ("", "Einsum"), (MICROSOFT, "FusedMatMul"))


def _matrices(node: ir.Node, side: int, transposed: bool = False) -> Operand:
    value, letter = argument(node, side), "AB"[side]
    if (rank := rank_of(value)) < 2:
        raise NotAttentionError("a product beside it is with a vector")
    # With transBatch, the first axis is the matrices' rows, and the batch follows it.
    has_rows_first = setting(node, f"transBatch{letter}")
    *batch, rows, columns = (*range(1, rank - 1), 0, rank - 1) if has_rows_first else range(rank)
    is_swapped = transposed != bool(setting(node, f"trans{letter}"))
    return Operand(value, (*batch, columns, rows) if is_swapped else (*batch, rows, columns))


def _labels(node: ir.Node) -> list[list[str]]:
    """Of both inputs and the output. An ellipsis becomes the numbers of its axes, counted from its end."""
    parts = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]+)", setting(node, "equation").replace(" ", ""))
    if parts is None:
        raise NotAttentionError(_NOT_ATTENTIONS)
    spans = [rank_of(argument(node, i)) - len(parts[i + 1]) + 3 if "..." in parts[i + 1] else 0 for i in (0, 1)]
    labels = []
    for text, span in zip(parts.groups(), (*spans, max(spans)), strict=True):
        before, ellipsis, after = text.partition("...")
        labels.append([*before, *(map(str, range(span, 0, -1)) if ellipsis else ()), *after])
    if any(len(set(own)) != len(own) for own in labels):
        raise NotAttentionError(_NOT_ATTENTIONS)
    return labels


def _operand(value: ir.Value, own: list[str], wanted: list[str]) -> Operand:
    if not set(wanted[-2:]) <= set(own) <= set(wanted):
        raise NotAttentionError(_NOT_ATTENTIONS)
    return Operand(value, tuple(own.index(label) if label in own else -1 for label in wanted))


def queries_and_keys(node: ir.Node) -> tuple[Operand, Operand]:
    if node.op_type != "Einsum":
        return _matrices(node, 0), _matrices(node, 1, transposed=True)
    *inputs, output = _labels(node)
    summed = [label for label in inputs[0] if label not in output]
    if len(summed) != 1 or len(output) < 2:
        raise NotAttentionError(_NOT_ATTENTIONS)
    *batch, query, key = output
    first = 0 if query in inputs[0] else 1
    q = _operand(argument(node, first), inputs[first], [*batch, query, *summed])
    return q, _operand(argument(node, 1 - first), inputs[1 - first], [*batch, key, *summed])


def values_and_output_axes(node: ir.Node, weights: ir.Value) -> tuple[Operand, list[int] | None]:
    side = 0 if node.inputs[0] is weights else 1
    if node.op_type != "Einsum":
        if side != 0:
            raise LeaveAloneError("its weights are the second factor of their product")
        if setting(node, "transA") or setting(node, "transBatchA") or setting(node, "alpha", 1) != 1:
            raise LeaveAloneError("its weights are transposed or scaled in their product")
        return _matrices(node, 1), None
    *inputs, output = _labels(node)
    columns = [label for label in inputs[1 - side] if label not in inputs[side]]
    if len(columns) != 1 or len(inputs[side]) < 2:
        raise NotAttentionError(_NOT_ATTENTIONS)
    *batch, query, key = inputs[side]
    if sorted(output) != sorted([*batch, query, *columns]):
        raise NotAttentionError(_NOT_ATTENTIONS)
    v = _operand(argument(node, 1 - side), inputs[1 - side], [*batch, key, *columns])
    return v, [output.index(label) for label in (*batch, query, *columns)]
