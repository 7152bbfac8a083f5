"""Writes a model as Keras source for any back end, and its weights in each layer's own order."""

from collections import Counter
from typing import Any

from numpy.typing import NDArray

from .graph import Graph, Node
from .keras_parts import PARTS
from .program import Block, Program, Step, call, describe_shapes, indented, with_parts

_MODULE = '''"""{name} for Keras 3, exported by Headwise. `load()` returns it with its weights."""

from pathlib import Path

import keras
import numpy as np
from keras import {imports}

WEIGHTS = Path(__file__).with_name({weights!r})


{parts}def build():
    """Shapes:

{shapes}
    """
{body}


def load(weights=WEIGHTS):
    model = build()
    with np.load(weights) as arrays:
        for layer in model.layers:
            layer.set_weights([arrays[f"{{layer.name}}/{{i}}"] for i in range(len(layer.weights))])
    return model
'''


def _string(name: str) -> str:
    return f'"{name}"'


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.arrays: dict[str, NDArray[Any]] = {}
        self.lines: list[str] = []
        self._shared = {name for name, count in Counter(step.name for step in program.steps).items() if count > 1}
        self._defined: set[str] = set()

    def _store(self, name: str, node: Node) -> str:
        """Keras orders a layer's weights as Headwise does, and gives the heads an axis."""
        for index, (part, weight) in enumerate(node.weights.items()):
            if part == "output_weight":
                weight = weight.reshape(node["heads"], node["value_dim"], -1)
            elif node.op == "attention" and part != "output_bias":
                weight = weight.reshape(*weight.shape[:-1], node["heads" if "query" in part else "kv_heads"], -1)
            self.arrays[f"{name}/{index}"] = weight
        return _string(name)

    def _attention(self, name: str, node: Node) -> str:
        kv_heads = node["kv_heads"] if node["kv_heads"] != node["heads"] else None
        return call(
            "Attention" if kv_heads or node["rope"] else "layers.MultiHeadAttention",
            num_heads=node["heads"],
            key_dim=node["key_dim"],
            value_dim=node["value_dim"] if node["value_dim"] != node["key_dim"] else None,
            kv_heads=kv_heads,
            dropout=node["dropout"] or None,
            use_bias=None if node["use_bias"] else False,
            rope=node["rope"] or None,
            name=self._store(name, node),
        )

    def _block(self, name: str, block: Block, inputs: list[str]) -> str:
        for kind, nodes in (("norm", block.norms), ("dense", block.denses)):
            for number, node in enumerate(nodes, 1):
                self._store(f"{name}_{kind}_{number}", node)
        arguments = []
        for variable, part, node in zip(inputs, ("attention", "cross"), block.attentions, strict=False):
            arguments += [variable, self._attention(f"{name}_{part}", node)]
        return call(
            "block",
            *arguments,
            name=_string(name),
            ff_dim=block.denses[0].width,
            activation=_string(block.activation),
            **block.settings,
            padding=self.program.padding_of(block.attentions[0]),
            memory_padding=self.program.padding_of(block.memory),
        )

    def _layer(self, step: Step) -> str:
        node, name = step.first, self._store(step.name, step.first)
        match node.op:
            case "embedding":
                return call("layers.Embedding", str(node["vocabulary"]), str(node.width), name=name)
            case "positions":
                return call("Positions", max_length=node["max_length"] if node["learned"] else None, name=name)
            case "layer_norm":
                return call("layers.LayerNormalization", epsilon=node["epsilon"], name=name)
            case "dense":
                activation = None if step.activation == "linear" else _string(step.activation)
                use_bias = None if node["use_bias"] else False
                return call("layers.Dense", str(node.width), activation=activation, use_bias=use_bias, name=name)
            case "dropout":
                return f"layers.Dropout({node['rate']})"
            case "activation":
                return f"layers.Activation({_string(step.activation)})"
            case "pooling":
                return f"layers.Global{node['kind'].title()}Pooling1D()"
            case "flatten":
                return "layers.Flatten()"
            case _:
                raise node.unknown()

    def expression(self, step: Step, inputs: list[str]) -> str:
        """Source for a step's result. A layer that several steps share first gets a line of its own."""
        node, x = step.first, inputs[0]
        if step.block is not None:
            return self._block(step.name, step.block, inputs)
        if node.op == "add":
            return f"{x} + {inputs[1]}"
        if node.op == "pooling" and (padding := self.program.padding_of(node.inputs[0])):
            return f"masked_{node['kind']}({x}, {padding})"
        if node.op == "attention":
            layer = self._attention(step.name, node)
            masks = self.program.masks_of(node)
            if any(masks.values()):
                return call("attend", layer, x, inputs[-1], **masks)
            return f"{layer}({x}, {inputs[-1]})"
        if step.name not in self._shared:
            return f"{self._layer(step)}({x})"
        if step.name not in self._defined:
            self._defined.add(step.name)
            self.lines.append(f"{step.name} = {self._layer(step)}")
        return f"{step.name}({x})"


def _input(graph: Graph, node: Node, name: str) -> str:
    shape = tuple(size if isinstance(size, int) else None for size in graph.external_shape(node))
    sizes = {"shape": shape[1:]} if graph.external_shape(node)[0] == "batch" else {"batch_shape": shape}
    return call("keras.Input", **sizes, dtype='"int32"' if node["tokens"] else None, name=_string(name))


def keras_source(graph: Graph, weights_name: str) -> tuple[str, dict[str, NDArray[Any]]]:
    program = Program(graph)
    writer = _Writer(program)

    def swapped(node: Node, name: str) -> str:
        return f"ops.swapaxes({name}, 0, 1)" if graph.is_length_first(node) else name

    lines, names = writer.lines, list(program.parameters.values())
    lines += [f"{name} = {_input(graph, node, name)}" for node, name in program.parameters.items()]
    lines.append(f"inputs = {names[0]}" if len(names) == 1 else f"inputs = [{', '.join(names)}]")
    lines += [f"{x} = {swapped(node, x)}" for node, x in program.parameters.items() if graph.is_length_first(node)]
    lines += program.mask_lines("ops.equal({}, 0)")
    for step in program.steps:
        before, inputs = program.begin(step)
        expression = writer.expression(step, inputs)
        lines += [*before, f"{inputs[0]} = {expression}"]
    output = swapped(graph.output, program.variable(graph.output))
    lines.append(f"return keras.Model(inputs, {output}, name={_string(program.name)})")
    body = indented(lines, 1)
    parts = with_parts(PARTS, body)
    imports = "layers, ops" if "ops." in parts + body else "layers"
    shapes = describe_shapes(graph, program)
    source = _MODULE.format(
        name=program.name, imports=imports, weights=weights_name, parts=parts, shapes=shapes, body=body
    )
    return source, writer.arrays
