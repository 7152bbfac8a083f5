"""Our operator, and putting it in the place of other nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .._core import MAX_HEAD_SIZE, MAX_RANK
from ._graph import FLOAT, FLOAT16, Builder, Input, LeaveAloneError, only_user, setting
from ._operands import Factor, Operand, bypass, steps_back
from ._terms import Term, mask_inputs

DOMAIN = "ai.headwise"
#: The inputs of our attention that are its mask, and the one that says where its tokens stood if it is packed.
MASK_INPUTS, KEPT_INPUT = slice(7, 15), 15
#: Each pair is a value of the graph, and the new one that takes its place.
Replacements = list[tuple[ir.Value, ir.Value]]


def is_our_attention(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in ("Attention", "Attention2", "HalfAttention")


def times(build: Builder, product: Input, factors: Sequence[Factor]) -> Input:
    for kind, factor in factors:
        product = build(kind, product, build.cast(factor, FLOAT))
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
    #: Of the output. The operator computes in float32, as ONNX Runtime does most of a float16 model on a CPU.
    kind: ir.DataType = FLOAT
    #: Whether k and v are a cache in float16, which would take longer to cast than to read.
    has_half_cache: bool = False

    def emit(self, build: Builder, output_axes: Sequence[int] | None) -> ir.Value:
        """`output_axes` says where the output stores each of [..., heads, queries, size]."""
        paths = [steps_back(self.q, "q"), steps_back(self.k, "k"), steps_back(self.v, "v")]
        if any(isinstance(size := step.size(-1), int) and size > MAX_HEAD_SIZE for path in paths for step in path):
            raise LeaveAloneError(f"its head size is over {MAX_HEAD_SIZE:,}")
        if max(len(operand.axes) for operand in (self.q, self.k, self.v)) > MAX_RANK:
            raise LeaveAloneError(f"its tensors have more than {MAX_RANK} axes")
        q, k, v = (bypass(build, path) for path in paths)
        heads = k.heads or v.heads
        tensors: list[Input] = [q.value, k.value, v.value]
        is_half = FLOAT16 in (self.kind, q.value.dtype)
        for index in range(1 if self.has_half_cache else 3) if is_half else ():
            tensors[index] = build.cast(tensors[index], FLOAT)
        output = build(
            "HalfAttention" if self.has_half_cache else "Attention2" if self.is_zero_if_hidden else "Attention",
            *(*tensors, times(build, self.scale, q.factors + k.factors)),
            *(self.softcap, self.sinks, self.key_count, *mask_inputs(build, self.bias)),
            domain=DOMAIN,
            q_axes=q.axes,
            k_axes=k.axes,
            v_axes=v.axes,
            output_axes=output_axes and tuple(output_axes),
            heads=heads and [heads],
            guarded=[1] if self.is_guarded else None,
            zero_if_hidden=[1] if self.is_zero_if_hidden else None,
            hiding=[int(np.finfo(np.float16).min)] if is_half else None,
        )
        output.dtype = FLOAT
        output = build.cast(output, self.kind)
        output.dtype = self.kind
        return output

    def replace(self, build: Builder, output: ir.Value, output_axes: Sequence[int] | None = None) -> Replacements:
        """Also takes in a transpose that follows."""
        user = only_user(output)
        if user is not None and (user.domain, user.op_type) == ("", "Transpose"):
            order = list(setting(user, "perm", ()))
            if order and order[-1] == len(order) - 1:
                output, output_axes = user.outputs[0], [order.index(axis) for axis in output_axes or range(len(order))]
        return [(output, self.emit(build, output_axes))]


def float_type(*values: ir.Value) -> ir.DataType:
    """The type of the first whose type is known. Each must be float32 or float16."""
    kinds = [value.dtype for value in values if value.dtype is not None]
    if not kinds:
        raise LeaveAloneError("its type is unknown")
    if other := next((kind for kind in kinds if kind not in (FLOAT, FLOAT16)), None):
        raise LeaveAloneError(f"it is in {other.name.lower()}, not float32 or float16")
    return kinds[0]
