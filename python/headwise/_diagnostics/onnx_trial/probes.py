"""Variants of a model that measure something, and are never written out."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from ...onnxruntime._graph import is_used
from ...onnxruntime._rewrite import draft, substitute, tidy

_CHECK_DOMAIN = "ai.headwise.check"
#: Up to 16 units in the last place, which is about what another order of summation does to a float32 block.
_NOISE = 2.0**-19


def _add(graph: ir.Graph, name: str, kind: str, *inputs: ir.Value, domain: str = "", **settings: Any) -> ir.Value:
    name = f"headwise_probe_{kind}_{name}"
    node = ir.node(kind, inputs, settings, domain=domain, outputs=[ir.Value(name=name)], name=name)
    graph.append(node)
    return node.outputs[0]


def _insert_after(old: ir.Value, new: ir.Value, readers: Collection[ir.Value]) -> None:
    """`new` takes the place of `old`, but for the nodes that give `readers`, whose first input it stays."""
    substitute(old, new)
    for reader in readers:
        node = reader.producer()
        assert node is not None
        node.replace_input_with(0, old)


def _graph_of(value: ir.Value) -> ir.Graph:
    node = value.producer()
    assert node is not None
    assert node.graph is not None
    return node.graph


def _take_branches_to(model: ir.Model, graph: ir.Graph) -> None:
    """Fixes the condition of each If around a subgraph."""
    owners = {
        setting.value: (node, name)
        for node in model.graph.all_nodes()
        for name, setting in node.attributes.items()
        if setting.type == ir.AttributeType.GRAPH
    }
    while graph in owners:
        node, name = owners.pop(graph)
        assert node.graph is not None
        graph = node.graph
        if (node.domain, node.op_type) == ("", "If"):
            choice = ir.tensor(np.array(name == "then_branch"))
            node.replace_input_with(0, _add(graph, f"choice_{len(owners)}", "Constant", value=choice))


def put_side_by_side(model: ir.Model, forced: int | None = None) -> list[list[int]]:
    """Keeps each block, feeds ours the same, and has the operator library note their difference.

    Gives the blocks' numbers, in one list for each graph. The branches that lead to the block `forced` are taken,
    whatever their conditions say.
    """
    drafted, numbers = draft(model), dict[ir.Graph, list[int]]()
    model.opset_imports[_CHECK_DOMAIN] = 1
    for number, replacements in drafted.blocks.items():
        graph = _graph_of(replacements[0][0])
        numbers.setdefault(graph, []).append(number)
        label = _add(graph, str(number), "Constant", value=ir.tensor(np.array(number, np.int64)))
        for index, (old, new) in enumerate(replacements):
            passed_on = _add(graph, f"{number}_{index}", "Compare", old, new, label, domain=_CHECK_DOMAIN)
            _insert_after(old, passed_on, [passed_on])
        if number == forced:
            _take_branches_to(model, graph)
    tidy(model, drafted.added)
    return list(numbers.values())


def add_rounding_noise(model: ir.Model) -> None:
    """Keeps the stock blocks, and disturbs the last bits of their outputs, differently on each run."""
    drafted = draft(model)
    for number, ((output, _), *_) in drafted.blocks.items():
        if is_used(output):
            graph, bounds = _graph_of(output), {"low": 1 - _NOISE, "high": 1 + _NOISE}
            factors = _add(graph, str(number), "RandomUniformLike", output, seed=number + 1.0, **bounds)
            noisy = _add(graph, str(number), "Mul", output, factors)
            _insert_after(output, noisy, [factors, noisy])
    tidy(model, drafted.added)
