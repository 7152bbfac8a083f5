"""An example from a layer of one of our models."""

import random
from typing import Any

import numpy as np

from ..._inspect.records import ModelRun
from ..._models.export.graph import Graph, Node
from ..._models.model import Model
from .drawn import Side, causal_mask, draw_tokens, numbered
from .example import Example, Tokens, check_size

_PROJECTIONS = {"Q": "query", "K": "key", "V": "value", "O": "output"}


class TrainedLayer:
    def __init__(self, model: Model, index: int) -> None:
        graph = Graph(model._core)
        nodes = [node for node in graph.nodes if node.op == "attention"]
        if not nodes:
            raise ValueError(f"the network {graph.name} has no attention layers")
        if not 0 <= index < len(nodes):
            raise ValueError(f"layer is {index}; expected 0 to {len(nodes) - 1}, for {graph.name}'s attention layers")
        self._model, self._index = model, index
        self._node: Node = nodes[index]
        self._origin = f"attention layer {index} of {graph.name}"
        self.is_cross = len(self._node.inputs) > 1

    def on_sample(self, given: str | dict[str, Any], sample: int) -> Example:
        """With what the layers before it make of a text, or of one sample of some arrays."""
        record = ModelRun(self._model._core, given).layers(sample)[self._index]
        x, context = (
            Tokens(labels or numbered(len(matrix), "token"), matrix.astype(np.float64))
            for labels, matrix in zip((record.query_tokens, record.key_tokens), record.inputs, strict=True)
        )
        example = self._example(x, context if self.is_cross else None)
        if record.options["mask"] is not None:
            example.visible &= record.options["mask"]
        return example

    def on_matrices(self, x: Side, context: Side | None, seed: int) -> Example:
        if context is not None and not self.is_cross:
            raise ValueError(f"{self._origin} is self-attention, and takes no context")
        generator = random.Random(seed)

        def tokens(name: str, side: Side, width: int) -> Tokens:
            if side.matrix is not None and side.matrix.shape[1] != width:
                raise ValueError(f"the {name} has {side.matrix.shape[1]} columns, and {self._origin} takes {width}")
            return draw_tokens(side, width, generator)

        return self._example(
            tokens("input", x, self._node.inputs[0].width),
            tokens("context", context, self._node.keys.width) if context else None,
        )

    def _example(self, x: Tokens, context: Tokens | None) -> Example:
        node, queries, keys = self._node, len(x.labels), len((context or x).labels)
        weights = {f"W_{letter}": node.weights[f"{name}_weight"] for letter, name in _PROJECTIONS.items()}
        sizes = sum(weight.size for weight in weights.values()), sum(sum(w.shape) for w in weights.values())
        check_size(queries, keys, node["heads"], *sizes)
        if node["use_bias"]:
            weights |= {f"b_{letter}": node.weights[f"{name}_bias"][None] for letter, name in _PROJECTIONS.items()}
        visible = causal_mask(queries, keys, node["causal"])
        if node["window"]:
            visible &= np.abs(np.arange(queries)[:, None] - np.arange(keys)) < node["window"]
        wide = {name: weight.astype(np.float64) for name, weight in weights.items()}
        return Example(x, context, node["heads"], node["kv_heads"], visible, wide, node["rope"], self._origin)
