"""Follows q, k and v back past what the operator does for nothing: transposes, scales and repeated heads."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ._graph import Builder, LeaveAloneError, argument, integers, is_copy, producer, setting
from ._shapes import Size, are_equal, entries_of, is_one_number, shape_of

#: "Mul" or "Div", and one number.
Factor = tuple[str, ir.Value]


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    #: The value's axes in the order [..., heads, length, size], with -1 for one that it lacks.
    axes: tuple[int, ...]
    factors: tuple[Factor, ...] = ()
    #: How many it had with its heads repeated.
    heads: int | None = None

    @property
    def rank(self) -> int:
        return max(self.axes) + 1

    def size(self, axis: int) -> Size:
        shape = shape_of(self.value)
        return shape[self.axes[axis]] if shape else None


def rank_of(value: ir.Value) -> int:
    if (shape := shape_of(value)) is None:
        raise LeaveAloneError("the rank of one of its tensors is unknown")
    return len(shape)


def scaling(node: ir.Node, most_rank: int) -> tuple[ir.Value, Factor] | None:
    """What a node multiplies or divides by one number, and that."""
    if node.domain != "" or node.op_type not in ("Mul", "Div"):
        return None
    for side in (1, 0) if node.op_type == "Mul" else (1,):
        if is_one_number(argument(node, side), most_rank):
            return argument(node, 1 - side), (node.op_type, argument(node, side))
    return None


def _permuted(operand: Operand, source: ir.Value, order: list[int]) -> Operand:
    return replace(operand, value=source, axes=tuple(-1 if axis < 0 else order[axis] for axis in operand.axes))


def _before_folded_transpose(operand: Operand, unfold: ir.Node) -> Operand | None:
    """PyTorch swaps the last two axes of k with the others folded into one."""
    swap = producer(unfold.inputs[0], "Transpose")
    fold = producer(swap.inputs[0] if swap else None, "Reshape")
    if not (swap and fold and list(setting(swap, "perm", ())) == [0, 2, 1]):
        return None
    before = shape_of(argument(fold, 0))
    if not (before and len(before) > 2):
        return None
    order = [*range(len(before) - 2), len(before) - 1, len(before) - 2]
    # A quantizer or a converter may have lost the shapes that the exporter declared, so the targets count too.
    folded, after = ([shape_of(node.outputs[0]), entries_of(argument(node, 1))] for node in (fold, unfold))
    is_swap = any(shape and are_equal(shape[1:], before[-2:]) for shape in folded) and any(
        shape and are_equal(shape, [before[axis] for axis in order]) for shape in after
    )
    return _permuted(operand, argument(fold, 0), order) if is_swap else None


def _before_repeat(operand: Operand, merge: ir.Node) -> Operand | None:
    """Each head gets an axis of its own, is repeated along that, and the two axes are merged."""
    repeat = producer(merge.inputs[0], "Expand", "Tile")
    unsqueeze = producer(repeat.inputs[0] if repeat else None, "Unsqueeze")
    if not (repeat and unsqueeze and len(operand.axes) > 2 and operand.heads is None):
        return None
    axis = operand.axes[-3]
    before, after = shape_of(argument(unsqueeze, 0)), shape_of(operand.value)
    counts = entries_of(argument(repeat, 1))
    if not (before and after and counts and len(counts) == len(before) + 1 and axis >= 0):
        return None
    if [new % len(counts) for new in integers(unsqueeze, "axes", 1) or ()] != [axis + 1]:
        return None
    repeated = shape_of(repeat.outputs[0]) or [None] * len(counts)
    for place, size in enumerate(before):
        own = place + (place > axis)
        if counts[own] != 1 and repeated[own] != size and (repeat.op_type, counts[own]) != ("Expand", size):
            return None
    heads = after[axis] if axis < len(after) else None
    if not (isinstance(heads, int) and are_equal(after, [*before[:axis], heads, *before[axis + 1 :]])):
        return None
    return replace(operand, value=argument(unsqueeze, 0), heads=heads)


def _step_back(operand: Operand, takes_factors: bool, takes_repeats: bool) -> Operand | None:
    node = operand.value.producer()
    if node is None or node.domain != "" or operand.value is not node.outputs[0]:
        return None
    if is_copy(node):
        return replace(operand, value=argument(node, 0))
    if node.op_type == "Transpose":
        return _permuted(operand, argument(node, 0), list(setting(node, "perm") or reversed(range(operand.rank))))
    if node.op_type == "Reshape":
        return _before_folded_transpose(operand, node) or (_before_repeat(operand, node) if takes_repeats else None)
    if takes_factors and (found := scaling(node, operand.rank)) and len(shape_of(found[0]) or ()) == operand.rank:
        return replace(operand, value=found[0], factors=(*operand.factors, found[1]))
    return None


def steps_back(operand: Operand, role: str) -> list[Operand]:
    """As far as its rows lie in one piece, or else all the way. `role` is "q", "k" or "v"."""
    steps = [operand]
    while earlier := _step_back(steps[-1], takes_factors=role != "v", takes_repeats=role != "q"):
        steps.append(earlier)
    whole = [index for index, step in enumerate(steps) if step.axes[-1] == step.rank - 1]
    return steps[: whole[-1] + 1] if whole else steps


def bypass(build: Builder, steps: list[Operand]) -> Operand:
    """Gives the last step. The others would still be computed if only for their shapes, so those come from it too."""
    *skipped, source = steps
    for step in skipped:
        for node in step.value.consumers():
            if producer(node.outputs[0], "Shape") and node.graph is step.value.graph is build.graph:
                roles = np.array([step.axes.index(axis) for axis in range(step.rank)])
                roles = roles[setting(node, "start") : setting(node, "end")]
                shape = build("Gather", build("Shape", source.value), np.array(source.axes)[roles])
                if source.heads != step.heads:
                    shape = build("Where", roles == len(step.axes) - 3, source.heads, shape)
                build.shapes[node.outputs[0]] = shape
    return source
