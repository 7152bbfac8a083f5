"""Writes a model as an ONNX graph of standard operators."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .graph import Graph, Node

#: The first with Attention and RotaryEmbedding.
_OPSET = 23
_IR_VERSION = 11
_MOST_BYTES = 2**31 - 2**24
_ACTIVATIONS = {
    "linear": "Identity",
    "relu": "Relu",
    "gelu": "Gelu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
}

Operand = str | NDArray[Any] | float | list[int]


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self.values: dict[Node, str] = {}
        self._scope = ""

    def _constant(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        dtype = np.float32 if isinstance(value, float) else np.int64 if isinstance(value, (int, list)) else None
        name = f"/{self._scope}/constant_{len(self.initializers)}"
        self.initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        name = f"/{self._scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, [*map(self._constant, inputs)], [name], name, **attributes))
        return name

    def _weight(self, node: Node, part: str) -> str:
        name: str = "/" + node["weights"][list(node.weights).index(part)]
        if name not in self.initializers:
            self.initializers[name] = numpy_helper.from_array(node.weights[part], name)
        return name

    def swap_batch_axis(self, node: Node, value: str) -> str:
        """Between the caller's layout of an input or output and the graph's, which has the batch first."""
        if not self.graph.is_length_first(node):
            return value
        return self.op("Transpose", value, perm=[1, 0, *range(2, len(node["shape"]) + 1)])

    def _project(self, node: Node, x: str, prefix: str = "") -> str:
        product = self.op("MatMul", x, self._weight(node, f"{prefix}weight"))
        return self.op("Add", product, self._weight(node, f"{prefix}bias")) if node["use_bias"] else product

    def _positions(self, x: str) -> str:
        return self.op("Range", 0, self.op("Gather", self.op("Shape", x), 1), 1)

    def _sinusoids(self, x: str, frequencies: NDArray[Any], phases: NDArray[Any]) -> str:
        """Angles are reduced in float64, which late positions need."""
        positions = self.op("Unsqueeze", self.op("Cast", self._positions(x), to=TensorProto.DOUBLE), [1])
        angles = self.op("Add", self.op("Mul", positions, frequencies), phases)
        reduced = self.op("Mod", angles, np.array(2 * np.pi), fmod=1)
        return self.op("Sin", self.op("Cast", reduced, to=TensorProto.FLOAT))

    def _rotate(self, x: str, heads: int, size: int) -> str:
        frequencies = 10000.0 ** (-np.arange(0, size, 2) / size)
        cos, sin = (self._sinusoids(x, frequencies, np.array(phase)) for phase in (np.pi / 2, 0.0))
        positions = self.op("Expand", self._positions(x), self.op("Shape", x, end=2))
        return self.op("RotaryEmbedding", x, cos, sin, positions, num_heads=heads)

    def _not_padding(self, tokens: Node, axes: list[int]) -> str:
        return self.op("Unsqueeze", self.op("Greater", self.values[tokens], 0), axes)

    def _any(self, flags: str, axis: int, keep: bool) -> str:
        numbers = self.op("Cast", flags, to=TensorProto.FLOAT)
        return self.op("Greater", self.op("ReduceMax", numbers, [axis], keepdims=int(keep)), 0.0)

    def _visible(self, node: Node, x: str, keys: str) -> str:
        """[batch or 1, queries, keys]"""
        ahead = self.op("Sub", self._positions(keys), self.op("Unsqueeze", self._positions(x), [0, 2]))
        window = node["window"] or 2**62
        limit = 1 if node["causal"] else window
        band = self.op("And", self.op("Greater", ahead, -window), self.op("Less", ahead, limit))
        return band if node.keys.padding is None else self.op("And", band, self._not_padding(node.keys.padding, [1]))

    def _repeat_kv(self, node: Node, x: str) -> str:
        """ONNX Runtime 1.23 pairs grouped heads with the wrong keys, so each head gets a copy of its own."""
        if node["kv_heads"] == node["heads"]:
            return x
        groups = [head * node["kv_heads"] // node["heads"] for head in range(node["heads"])]
        split = self.op("Reshape", x, [0, 0, node["kv_heads"], -1])
        return self.op("Reshape", self.op("Gather", split, groups, axis=2), [0, 0, -1])

    def _attention(self, node: Node, x: str, keys: str) -> str:
        q = self._project(node, x, "query_")
        k, v = self._project(node, keys, "key_"), self._project(node, keys, "value_")
        if node["rope"]:
            q, k = self._rotate(q, node["heads"], node["key_dim"]), self._rotate(k, node["kv_heads"], node["key_dim"])
        k, v = self._repeat_kv(node, k), self._repeat_kv(node, v)
        heads = {"q_num_heads": node["heads"], "kv_num_heads": node["heads"]}
        if node.keys.padding is None and node["window"] is None and (len(node.inputs) == 1 or not node["causal"]):
            return self._project(node, self.op("Attention", q, k, v, is_causal=int(node["causal"]), **heads), "output_")
        visible = self._visible(node, x, keys)
        attended = self.op("Attention", q, k, v, self.op("Unsqueeze", visible, [1]), **heads)
        # Runtimes disagree about a query that sees no key.
        return self._project(node, self.op("Where", self._any(visible, 2, keep=True), attended, 0.0), "output_")

    def _pool(self, node: Node, x: str) -> str:
        tokens, is_average = node.inputs[0].padding, node["kind"] == "average"
        if tokens is None:
            return self.op("ReduceMean" if is_average else "ReduceMax", x, [1], keepdims=0)
        present = self._not_padding(tokens, [2])
        if not is_average:
            largest = self.op("ReduceMax", self.op("Where", present, x, -np.inf), [1], keepdims=0)
            return self.op("Where", self._any(present, 1, keep=False), largest, 0.0)
        count = self.op("ReduceSum", self.op("Cast", present, to=TensorProto.FLOAT), [1], keepdims=0)
        total = self.op("ReduceSum", self.op("Where", present, x, 0.0), [1], keepdims=0)
        return self.op("Div", total, self.op("Max", count, 1.0))

    def compute(self, node: Node) -> str:
        self._scope = node["layer"] if node.inputs else "inputs"
        if node.op == "input":
            return self.swap_batch_axis(node, node["name"])
        x, other = self.values[node.inputs[0]], self.values[node.inputs[-1]]
        match node.op:
            case "embedding":
                return self.op("Gather", self._weight(node, "table"), x)
            case "positions" if node["learned"]:
                return self.op("Add", x, self.op("Gather", self._weight(node, "table"), self._positions(x)))
            case "positions":
                columns = np.arange(node.width)
                frequencies = 10000.0 ** (-(columns - columns % 2) / node.width)
                return self.op("Add", x, self._sinusoids(x, frequencies, columns % 2 * np.pi / 2))
            case "attention":
                return self._attention(node, x, other)
            case "layer_norm":
                scale, shift = self._weight(node, "scale"), self._weight(node, "shift")
                return self.op("LayerNormalization", x, scale, shift, epsilon=float(node["epsilon"]))
            case "dense":
                return self._project(node, x)
            case "activation" if node["function"] == "swish":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "activation":
                return self.op(_ACTIVATIONS[node["function"]], x)
            case "add":
                return self.op("Add", x, other)
            case "pooling":
                return self._pool(node, x)
            case "flatten":
                return self.op("Flatten", x)
            case "dropout":
                return x
            case _:
                raise node.unknown()


def _value_info(graph: Graph, node: Node, name: str) -> onnx.ValueInfoProto:
    stream = node
    while stream.inputs:
        stream = stream.inputs[0]
    shape = [f"{stream['name']}_length" if size == "length" else size for size in graph.external_shape(node)]
    dtype = TensorProto.INT64 if node.fields.get("tokens") else TensorProto.FLOAT
    return helper.make_tensor_value_info(name, dtype, shape)


def onnx_bytes(graph: Graph) -> bytes:
    if sum(weight.nbytes for node in graph.nodes for weight in node.weights.values()) > _MOST_BYTES:
        raise ValueError("the weights are over the 2 GB that one ONNX file can hold; export to torch or keras")
    writer = _Writer(graph)
    for node in graph.nodes:
        writer.values[node] = writer.compute(node)
    output = "output"
    while any(node["name"] == output for node in graph.inputs):
        output += "_"
    result = writer.swap_batch_axis(graph.output, writer.values[graph.output])
    writer.nodes.append(helper.make_node("Identity", [result], [output]))
    inputs = [_value_info(graph, node, node["name"]) for node in graph.inputs]
    outputs = [_value_info(graph, graph.output, output)]
    body = helper.make_graph(writer.nodes, graph.name, inputs, outputs, list(writer.initializers.values()))
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="Headwise")
    return bytes(model.SerializeToString())
