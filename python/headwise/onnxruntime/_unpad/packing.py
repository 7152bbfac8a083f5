"""Builds the packed graph that a plan describes. Only attention and the choice of tokens are our operators."""

import numpy as np
import onnx_ir as ir

from .._graph import BOOL, INT64, Builder, Input, argument, is_used, names_in, producer, setting, substitute, tidy
from .._node import DOMAIN, KEPT_INPUT, MASK_INPUTS, Replacements, is_our_attention
from .._shapes import shape_of
from .analysis import Plan
from .layouts import Axis, KeepPaddingError, Layout, token_axes
from .row_wise import Step

#: An answer must not be found in the padding, as it could be if its logits there were zeros.
_FILLINGS = {"start_logits": -1e4, "end_logits": -1e4}


def _tokens_first(layout: Layout) -> list[int]:
    return [*token_axes(layout), *(axis for axis, size in enumerate(layout) if not isinstance(size, Axis))]


def _declare(value: ir.Value, layout: Layout) -> None:
    """ONNX Runtime fuses a bias with its activation only where it knows their widths.

    The number of tokens has no name on purpose. With one, it would also fuse each sum and norm into a
    SkipLayerNormalization, which on a CPU is slower than the two.
    """
    if value.type is not None:
        value.shape = ir.Shape([{Axis.BATCH: 1}.get(size) if isinstance(size, Axis) else size for size in layout])


class _Packer:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._plan = plan
        self.build = build = Builder(model.graph, plan.layouts.opset, names_in(model))
        self._sizes = build("Gather", build("Shape", plan.tokens), [0, 1])
        self._packed: dict[ir.Value, ir.Value] = {}
        kept = build.cast(build.cast(plan.mask, BOOL), INT64)
        for mask in dict.fromkeys(tuple(node.inputs[MASK_INPUTS]) for node in plan.steps if is_our_attention(node)):
            positions = sorted(plan.positions) or None
            kept = build("KeptTokens", kept, self._sizes, *mask, domain=DOMAIN, positions=positions)
            kept.dtype, kept.shape = INT64, ir.Shape([None, None])
        self._kept = kept
        #: [1, tokens, 2]: the sequence and the position of each.
        self._places = build.unsqueeze(build("Transpose", build("NonZero", kept)), 0)

    def _transpose(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == sorted(order) else self.build("Transpose", value, perm=order)

    def _pack(self, value: ir.Value, layout: Layout) -> ir.Value:
        """Of a value that has this layout or broadcasts to it."""
        if value in self._packed:
            return self._packed[value]
        build, order, places = self.build, _tokens_first(layout), self._places
        missing = len(layout) - len(shape_of(value) or ())
        whole = self._transpose(build.unsqueeze(value, *range(missing)) if missing else value, order)
        if value is not self._plan.tokens:  # Along an axis of size 1, every token reads entry 0.
            is_long = build("Greater", build("Gather", build("Shape", whole), [0, 1]), 1)
            places = build("Mul", places, build.cast(is_long, INT64))
        return self._transpose(build("GatherND", whole, places), np.argsort(order).tolist())

    def _sum_and_norm(self, node: ir.Node, inputs: list[Input]) -> list[ir.Value]:
        """The outputs of a SkipLayerNormalization, from the faster pair, which pays for the packing itself."""
        tokens, skipped, gains, offsets, bias = [*inputs, None, None][:5]
        total = self.build("Add", tokens, skipped)
        total = total if bias is None else self.build("Add", total, bias)
        normal = self.build(
            "LayerNormalization", total, gains, offsets, axis=-1, epsilon=setting(node, "epsilon", 1e-12)
        )
        normal.type = total.type = node.outputs[0].type
        return [normal, total, total, total]

    def copy(self, node: ir.Node, step: Step) -> Replacements:
        """Adds the node on packed inputs. Gives those of its outputs that are not by token, with their new values."""
        inputs: list[Input] = list(node.inputs)
        for index, layout in step.packed.items():
            inputs[index] = self._pack(argument(node, index), layout)
        for index, numbers in step.replaced.items():
            inputs[index] = numbers
        if is_our_attention(node):
            inputs += [*[None] * (KEPT_INPUT - len(inputs)), self._kept]
        is_fused = node.op_type == "SkipLayerNormalization"
        outputs, others = self._sum_and_norm(node, inputs) if is_fused else self.build.copy(node, inputs), []
        for old, new, own in zip(node.outputs, outputs, step.outputs, strict=False):
            if own is None:
                others += [(old, new)] if is_used(old) else []
            elif old.name:
                self._packed[old] = new
                _declare(new, own)
        return others

    def unpack(self, value: ir.Value) -> ir.Value:
        """Each position looks up its token's row, or a first row of zeros."""
        build, layout = self.build, self._plan.layouts.known[value]
        order = _tokens_first(layout)
        features = [size for size in layout if isinstance(size, int)]
        assert value.dtype is not None
        filling = _FILLINGS.get(str(value.name), 0) if value.is_graph_output() and not value.uses() else 0
        rows = build("Reshape", self._transpose(self._packed[value], order), [-1, *features])
        rows = build("Concat", np.full([1, *features], filling, value.dtype.numpy()), rows, axis=0)
        # Without a Reshape to the batch's sizes, which would take a 0 among them for "copy this size".
        within = build("CumSum", self._kept, 1)
        before = build("CumSum", build.slice(within, 1, [-1], [np.iinfo(np.int64).max]), 0, exclusive=1)
        numbers = build("Mul", build("Add", within, before), self._kept)
        return self._transpose(build("Gather", rows, numbers), np.argsort(order).tolist())

    def padded_shape(self, node: ir.Node, layout: Layout) -> ir.Value:
        """What a Shape node gave, without the padded tensor."""
        sizes = layout[setting(node, "start") : setting(node, "end")]
        fixed = [size for size in sizes if isinstance(size, int)]
        places = [size.value if isinstance(size, Axis) else 2 + fixed.index(size) for size in sizes]
        every = self.build("Concat", self._sizes, fixed, axis=0) if fixed else self._sizes
        return self.build("Gather", every, np.array(places, np.int64))


def pack(model: ir.Model, plan: Plan) -> None:
    """In place. Every node that can run on packed tokens gets a copy that does, and then what is not needed goes."""
    if any(value.dtype is None for value in plan.unpacked):
        raise KeepPaddingError("the type of one of its results is unknown")
    originals = list(model.graph)
    packer, replacements = _Packer(model, plan), Replacements()
    for node in originals:
        if node in plan.steps:
            replacements += packer.copy(node, plan.steps[node])
        elif producer(node.outputs[0], "Shape") and (layout := plan.layouts.of(node.inputs[0])):
            replacements.append((node.outputs[0], packer.padded_shape(node, layout)))
    replacements += [(value, packer.unpack(value)) for value in plan.unpacked]
    for old, new in [(old, packer.build.nameable(new)) for old, new in replacements]:
        substitute(old, new)
    tidy(model, set(model.graph))
