"""Variants of a model that measure something, and are never written out."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ...onnxruntime._graph import FLOAT, substitute, tidy
from ...onnxruntime._rewrite import draft

_CHECK_DOMAIN = "ai.headwise.check"
_NOISE_INPUT = "headwise_probe_coarseness"


def _add(graph: ir.Graph, name: str, kind: str, *inputs: ir.Value, domain: str = "", **settings: Any) -> ir.Value:
    name = f"headwise_probe_{kind}_{name}"
    node = ir.node(kind, inputs, settings, domain=domain, outputs=[ir.Value(name=name)], name=name)
    graph.append(node)
    return node.outputs[0]


def _insert_after(old: ir.Value, new: ir.Value, *readers: ir.Value) -> None:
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
            name, kind = f"{number}_{index}", int(replacements[0][1].dtype or FLOAT)
            theirs, ours = (
                _add(graph, f"{name}_{side}", "Cast", x, to=int(FLOAT)) for side, x in enumerate((old, new))
            )
            compared = _add(graph, name, "Compare", theirs, ours, label, domain=_CHECK_DOMAIN)
            _insert_after(old, _add(graph, name, "Cast", compared, to=kind), theirs)
        if number == forced:
            _take_branches_to(model, graph)
    tidy(model, drafted.added)
    return list(numbers.values())


def add_rounding_noise(model: ir.Model) -> None:
    """Keeps the stock blocks, and disturbs the last bits of their outputs, by an input that `noise_feeds` gives.

    x + c·x − c·x is x, rounded as coarsely as c·x is. ONNX Runtime lacks the random operators of recent opsets.
    """
    drafted = draft(model)
    coarseness = ir.Value(name=_NOISE_INPUT, type=ir.TensorType(FLOAT), shape=ir.Shape([]))
    model.graph.inputs.append(coarseness)
    for number, ((output, ours), *_) in drafted.blocks.items():
        graph, name = _graph_of(output), str(number)
        larger = _add(graph, name, "Mul", output, _add(graph, name, "Cast", coarseness, to=int(ours.dtype or FLOAT)))
        total = _add(graph, name, "Add", output, larger)
        _insert_after(output, _add(graph, name, "Sub", total, larger), larger, total)
    tidy(model, drafted.added)


def noise_feeds(draws: int) -> list[dict[str, np.ndarray]]:
    """Each changes a number by at most 2e-6 of itself, a little more than another order of summation would."""
    return [{_NOISE_INPUT: np.array(c, np.float32)} for c in np.random.default_rng(0).uniform(20, 30, draws)]
