"""Our operator, and putting it in the place of other nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ._graph import FLOAT, Builder, Input, LeaveAloneError, only_user, setting
from ._operands import Factor, Operand, bypass, steps_back
from ._terms import Term, mask_inputs

DOMAIN = "ai.headwise"
_MOST_HEAD_SIZE, _MOST_RANK = 1024, 8
#: Each pair is a value of the graph, and the new one that takes its place.
Replacements = list[tuple[ir.Value, ir.Value]]


def times(build: Builder, product: Input, factors: Sequence[Factor]) -> Input:
    for kind, factor in factors:
        product = build(kind, product, factor)
    return product


@dataclass
class Attention:
    q: Operand
    k: Operand
    v: Operand
    scale: Input
    softcap: Input = None
    bias: Term | None = None
    sinks: Input = None
    key_count: Input = None
    #: Whether a row with no softmax gives zeros, and not NaN.
    is_guarded: bool = False
    #: Whether only a row with every key hidden does, so that a NaN among the scores stays one.
    is_zero_if_hidden: bool = False

    def emit(self, build: Builder, output_axes: Sequence[int] | None) -> ir.Value:
        """`output_axes` says where the output stores each of [..., heads, queries, size]."""
        paths = [steps_back(self.q, "q"), steps_back(self.k, "k"), steps_back(self.v, "v")]
        if any(isinstance(size := step.size(-1), int) and size > _MOST_HEAD_SIZE for path in paths for step in path):
            raise LeaveAloneError("its head size is over 1,024")
        if max(len(operand.axes) for operand in (self.q, self.k, self.v)) > _MOST_RANK:
            raise LeaveAloneError("its tensors have more than 8 axes")
        q, k, v = (bypass(build, path) for path in paths)
        heads = k.heads or v.heads
        return build(
            "Attention",
            *(q.value, k.value, v.value, times(build, self.scale, q.factors + k.factors)),
            *(self.softcap, self.sinks, self.key_count, *mask_inputs(build, self.bias)),
            domain=DOMAIN,
            q_axes=q.axes,
            k_axes=k.axes,
            v_axes=v.axes,
            output_axes=output_axes and tuple(output_axes),
            heads=heads and [heads],
            guarded=[1] if self.is_guarded else None,
            zero_if_hidden=[1] if self.is_zero_if_hidden else None,
        )

    def replace(self, build: Builder, output: ir.Value, output_axes: Sequence[int] | None = None) -> Replacements:
        """Also takes in a transpose that follows."""
        user = only_user(output)
        if user is not None and (user.domain, user.op_type) == ("", "Transpose"):
            order = list(setting(user, "perm", ()))
            if order and order[-1] == len(order) - 1:
                output, output_axes = user.outputs[0], [order.index(axis) for axis in output_axes or range(len(order))]
        return [(output, self.emit(build, output_axes))]


def require_float32(*values: ir.Value) -> None:
    kinds = {value.dtype for value in values} - {None}
    if kinds != {FLOAT}:
        other = next(iter(kinds - {FLOAT}), None)
        raise LeaveAloneError("its type is unknown" if other is None else f"it is in {other.name.lower()}, not float32")
