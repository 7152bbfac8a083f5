"""Writes a model as PyTorch source, and its weights as that module's state_dict."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._io.log import log
from .graph import Graph, Node
from .program import Block, Program, Step, call, describe_shapes, indented, with_parts
from .torch_parts import PARTS

#: As a function of {}, and as a module.
_ACTIVATIONS = {
    "linear": ("{}", "nn.Identity()"),
    "relu": ("F.relu({})", "nn.ReLU()"),
    "gelu": ("F.gelu({})", "nn.GELU()"),
    "tanh": ("torch.tanh({})", "nn.Tanh()"),
    "sigmoid": ("torch.sigmoid({})", "nn.Sigmoid()"),
    "swish": ("F.silu({})", "nn.SiLU()"),
    "softmax": ("F.softmax({}, dim=-1)", "nn.Softmax(dim=-1)"),
}

_MODULE = '''"""{name} for PyTorch, exported by Headwise. `load()` returns it with its weights."""

from pathlib import Path

import numpy as np
import torch
{imports}from torch import nn

WEIGHTS = Path(__file__).with_name({weights!r})


{parts}class {name}(nn.Module):
    """Shapes:

{shapes}
    """

    def __init__(self):
        super().__init__()
{layers}

    def forward(self, {parameters}):
{forward}


def load(weights=WEIGHTS):
    model = {name}()
    with np.load(weights) as arrays:
        model.load_state_dict({{name: torch.from_numpy(array) for name, array in arrays.items()}})
    return model.eval()
'''


def _unsupported_reason(node: Node) -> str | None:
    """Why nn.MultiheadAttention is not this layer."""
    if node["heads"] * node["key_dim"] != node.width:
        return f"{node['heads']} heads × key_dim {node['key_dim']} is not the width, {node.width}"
    if node["value_dim"] != node["key_dim"]:
        return "value_dim is not key_dim"
    if node["kv_heads"] != node["heads"]:
        return "its heads are grouped"
    return "it has rotary positions" if node["rope"] else None


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.layers: dict[str, str] = {}
        self.state: dict[str, NDArray[Any]] = {}

    def _store(self, path: str, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> None:
        self.state[f"{path}weight"] = np.ascontiguousarray(weight)
        if bias is not None:
            self.state[f"{path}bias"] = bias

    def _store_projection(self, path: str, node: Node, prefix: str = "") -> None:
        self._store(f"{path}.", node.weights[f"{prefix}weight"].T, node.weights.get(f"{prefix}bias"))

    def _attention(self, path: str, node: Node) -> str:
        context_width = node.keys.width if node.keys.width != node.width else None
        common = {"dropout": node["dropout"] or None, "bias": None if node["use_bias"] else False}
        if reason := _unsupported_reason(node):
            log.info("%s gets explicit projections, not nn.MultiheadAttention: %s", path, reason)
            for part in ("query", "key", "value", "output"):
                self._store_projection(f"{path}.{part}", node, f"{part}_")
            sizes = {"width": node.width} | {name: node[name] for name in ("heads", "key_dim", "value_dim")}
            sizes["kv_heads"] = node["kv_heads"] if node["kv_heads"] != node["heads"] else None
            return call("Attention", **sizes, context_width=context_width, **common, rope=node["rope"] or None)
        parts = ("query", "key", "value")
        if context_width is None:
            self._store(f"{path}.in_proj_", np.concatenate([node.weights[f"{part}_weight"].T for part in parts]))
        else:
            for part in parts:
                self._store(f"{path}.{part[0]}_proj_", node.weights[f"{part}_weight"].T)
        if node["use_bias"]:
            self.state[f"{path}.in_proj_bias"] = np.concatenate([node.weights[f"{part}_bias"] for part in parts])
        self._store_projection(f"{path}.out_proj", node, "output_")
        sizes = {"embed_dim": node.width, "num_heads": node["heads"]}
        return call(
            "nn.MultiheadAttention", **sizes, **common, kdim=context_width, vdim=context_width, batch_first=True
        )

    def _block(self, name: str, block: Block, inputs: list[str]) -> str:
        first = block.attentions[0]
        for index, norm in enumerate(block.norms):
            self._store(f"{name}.norms.{index}.", norm.weights["scale"], norm.weights["shift"])
        for index, dense in zip((0, 3), block.denses, strict=True):
            self._store_projection(f"{name}.feed_forward.{index}", dense)
        paths = f"{name}.attention", f"{name}.cross_attention"
        attentions = map(self._attention, paths, block.attentions)
        sizes = {"width": first.width, "ff_dim": block.denses[0].width}
        activation = _ACTIVATIONS[block.activation][1]
        self.layers[name] = call("Block", *attentions, **sizes, activation=activation, **block.settings)
        padding_of = self.program.padding_of
        return call(f"self.{name}", *inputs, padding=padding_of(first), memory_padding=padding_of(block.memory))

    def expression(self, step: Step, inputs: list[str]) -> str:
        """Source for a step's result. Its layer and its weights are stored on the way."""
        node, name, x = step.first, step.name, inputs[0]
        if step.block is not None:
            return self._block(name, step.block, inputs)
        match node.op:
            case "embedding" | "positions" if node.weights:
                self._store(f"{name}.", node.weights["table"])
                self.layers[name] = "nn.Embedding({}, {})".format(*node.weights["table"].shape)
                if node.op == "embedding":
                    return f"self.{name}({x}.long())"
                return f"{x} + self.{name}.weight[: {x}.shape[1]]"
            case "positions":
                return f"{x} + sinusoids({x}, {x}.shape[1], {node.width})"
            case "attention":
                self.layers[name] = self._attention(name, node)
                masks = self.program.masks_of(node)
                if any(masks.values()):
                    return call("attend", f"self.{name}", x, inputs[-1], **masks)
                return f"self.{name}({x}, {inputs[-1]}, {inputs[-1]}, need_weights=False)[0]"
            case "layer_norm":
                self._store(f"{name}.", node.weights["scale"], node.weights["shift"])
                self.layers[name] = call("nn.LayerNorm", str(node.width), eps=node["epsilon"])
            case "dense":
                self._store_projection(name, node)
                bias = None if node["use_bias"] else False
                self.layers[name] = call("nn.Linear", str(node.inputs[0].width), str(node.width), bias=bias)
            case "dropout":
                self.layers[name] = f"nn.Dropout({node['rate']})"
            case "activation":
                return _ACTIVATIONS[step.activation][0].format(x)
            case "add":
                return f"{x} + {inputs[1]}"
            case "pooling":
                padding = self.program.padding_of(node.inputs[0])
                plain = f"{x}.mean(dim=1)" if node["kind"] == "average" else f"{x}.amax(dim=1)"
                return f"masked_{node['kind']}({x}, {padding})" if padding else plain
            case "flatten":
                return f"{x}.flatten(1)"
            case _:
                raise node.unknown()
        return _ACTIVATIONS[step.activation][0].format(f"self.{name}({x})")


def torch_source(graph: Graph, weights_name: str) -> tuple[str, dict[str, NDArray[Any]]]:
    program = Program(graph)
    writer = _Writer(program)

    def swap(node: Node) -> str:
        return ".transpose(0, 1)" if graph.is_length_first(node) else ""

    lines = [f"{name} = {name}{swap(node)}" for node, name in program.parameters.items() if swap(node)]
    lines += program.mask_lines("{} == 0")
    for step in program.steps:
        before, inputs = program.begin(step)
        lines += [*before, f"{inputs[0]} = {writer.expression(step, inputs)}"]
    lines.append(f"return {program.variable(graph.output)}{swap(graph.output)}")
    layers = indented((f"self.{name} = {layer}" for name, layer in writer.layers.items()), 2)
    forward = indented(lines, 2)
    parts = with_parts(PARTS, layers + forward)
    source = _MODULE.format(
        name=program.name,
        imports="import torch.nn.functional as F\n" if " F." in parts + forward else "",
        weights=weights_name,
        parts=parts,
        shapes=describe_shapes(graph, program),
        layers=layers,
        parameters=", ".join(program.parameters.values()),
        forward=forward,
    )
    return source, writer.state
