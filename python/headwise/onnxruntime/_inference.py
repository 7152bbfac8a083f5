"""Gives a model's values the types and shapes that can be inferred."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

import onnx.parser
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ._graph import MICROSOFT, setting
from ._shapes import refresh_shapes

_STAND_IN_DOMAIN = "ai.headwise.shapes"
_UNKNOWN = f"{{y}} = {_STAND_IN_DOMAIN}.Unknown()"
_SAME = "{y} = Identity(x0)"
#: The same but for its last size, which is unknown.
_OTHER_WIDTH = "{y}_any = Cast<to = 9>(x0) {y} = Compress<axis = -1>(x0, {y}_any)"
_OTHER_WIDTH_IN_FLOAT = (
    "{y}_any = Cast<to = 9>(x0) {y}_float = Cast<to = 1>(x0) {y} = Compress<axis = -1>({y}_float, {y}_any)"
)
_JOINED_HEADS = (
    "{y}_shape = Constant<value = int64[3] {{0, 0, -1}}>() {y}_joined = Reshape(x0, {y}_shape) "
    "{y}_any = Cast<to = 9>(x0) {y} = Compress<axis = -1>({y}_joined, {y}_any)"
)
_EMBEDDED = "{y} = Gather(x2, x0)"
_ONE_FOR_EACH_SEQUENCE = "{y}_first = Constant<value = int64 {{0}}>() {y} = Gather<axis = 1>(x0, {y}_first)"
#: ONNX's inference stops at an operator of ONNX Runtime's own, and the optimizer puts one at the very start of a model.
#: For each output of those that it writes, these are standard nodes whose result has the same type and shape.
_STAND_INS: dict[str, tuple[str | None, ...]] = {
    "EmbedLayerNormalization": (_EMBEDDED, _ONE_FOR_EACH_SEQUENCE, _EMBEDDED),
    "QEmbedLayerNormalization": ("{y}_rows = Gather(x2, x0) {y} = Cast<to = 1>({y}_rows)", _ONE_FOR_EACH_SEQUENCE),
    **dict.fromkeys(("QAttention", "MatMulIntegerToFloat"), (_OTHER_WIDTH_IN_FLOAT,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (_SAME, None, None, _SAME)),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasAdd", "RotaryEmbedding"), (_SAME,)),
    **dict.fromkeys(("GroupNorm", "SimplifiedLayerNormalization", "LayerNormalization"), (_SAME,)),
    **dict.fromkeys(("Attention", "MatMulNBits", "BiasSplitGelu", "DynamicQuantizeMatMul"), (_OTHER_WIDTH,)),
    **dict.fromkeys(("MultiHeadAttention", "GroupQueryAttention"), (_JOINED_HEADS,)),
}
#: ONNX Runtime has these in the standard's domain, the second before the standard had it.
_IN_STANDARD_DOMAIN = ("SimplifiedLayerNormalization", "LayerNormalization")


def _stand_in_outputs(node: ir.Node, opset: int) -> tuple[str | None, ...]:
    if node.domain == MICROSOFT and node.op_type == "FusedMatMul":
        if not any(setting(node, name) for name in ("transA", "transB", "transBatchA", "transBatchB")):
            return ("{y} = MatMul(x0, x1)",)
        # A Tile by unknown counts keeps only the rank, and a sum then has the larger one.
        return ("n = NonZero(x0) a = Tile(x0, n) b = Tile(x1, n) {y} = Add(a, b)",)
    is_standard = node.op_type == "LayerNormalization" and opset >= 17
    if node.domain == MICROSOFT or (node.domain == "" and node.op_type in _IN_STANDARD_DOMAIN and not is_standard):
        return _STAND_INS.get(node.op_type, ())
    return ()


def _stand_in(name: str, node: ir.Node, outputs: tuple[str | None, ...]) -> ir.Function:
    inputs = ", ".join(f"x{index}" for index in range(len(node.inputs)))
    names = [f"y{index}" for index in range(len(node.outputs))]
    body = " ".join((text or _UNKNOWN).format(y=y) for y, text in zip_longest(names, outputs[: len(names)]))
    imports = f'["" : 13, "{_STAND_IN_DOMAIN}" : 1]'
    header = f'<domain: "{_STAND_IN_DOMAIN}", opset_import: {imports}> {name} ({inputs}) => ({", ".join(names)})'
    return ir.serde.deserialize_function(onnx.parser.parse_function(f"{header} {{ {body} }}"))


@contextmanager
def _standing_in(model: ir.Model, opset: int) -> Iterator[None]:
    """For a while, each such node calls a function of standard nodes."""
    originals: list[tuple[ir.Node, str, str]] = []
    for node in model.graph.all_nodes():
        if outputs := _stand_in_outputs(node, opset):
            name = f"{node.op_type}_{len(originals)}"
            model.functions[_STAND_IN_DOMAIN, name, ""] = _stand_in(name, node, outputs)
            originals.append((node, node.domain, node.op_type))
            node.domain, node.op_type = _STAND_IN_DOMAIN, name
    model.opset_imports[_STAND_IN_DOMAIN] = 1
    yield
    del model.opset_imports[_STAND_IN_DOMAIN]
    for node, domain, kind in originals:
        del model.functions[_STAND_IN_DOMAIN, node.op_type, ""]
        node.domain, node.op_type = domain, kind


def infer_shapes(model: ir.Model, opset: int) -> None:
    """The graphs' inputs and outputs stay as they were declared."""
    declared = [(value, value.shape) for graph in model.graphs() for value in (*graph.inputs, *graph.outputs)]
    with _standing_in(model, opset):
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        value.shape = shape
    refresh_shapes(model)
