"""Variants of a model that measure something, and are never written out."""

import numpy as np
import onnx_ir as ir

from ...onnxruntime._graph import FLOAT, Builder, names_in, opset_of, substitute, tidy
from ...onnxruntime._rewrite import draft

_CHECK_DOMAIN = "ai.headwise.check"
_NOISE_INPUT = "headwise_probe_coarseness"


def _insert_after(old: ir.Value, new: ir.Value, *readers: ir.Value) -> None:
    """`new` takes the place of `old`, but for the nodes that give `readers`, whose first input it stays."""
    substitute(old, new)
    for reader in readers:
        node = reader.producer()
        assert node is not None
        node.replace_input_with(0, old)


def _builder_in(model: ir.Model, graph: ir.Graph | None, names: set[str]) -> Builder:
    """A new one for each block, so that no two blocks share a node whose input is then changed."""
    assert graph is not None
    return Builder(graph, opset_of(model), names)


def _take_branches_to(model: ir.Model, graph: ir.Graph, names: set[str]) -> None:
    """Fixes the condition of each If around a subgraph."""
    owners = {
        setting.value: (node, name)
        for node in model.graph.all_nodes()
        for name, setting in node.attributes.items()
        if setting.type == ir.AttributeType.GRAPH
    }
    while graph in owners:
        node, name = owners.pop(graph)
        build = _builder_in(model, node.graph, names)
        if (node.domain, node.op_type) == ("", "If"):
            node.replace_input_with(0, build.value(name == "then_branch"))
        graph = build.graph


def put_side_by_side(model: ir.Model, forced: int | None = None) -> list[list[int]]:
    """Keeps each block, feeds ours the same, and has the operator library note their difference.

    Gives the blocks' numbers, in one list for each graph. The branches that lead to the block `forced` are taken,
    whatever their conditions say.
    """
    drafted, numbers = draft(model), dict[ir.Graph, list[int]]()
    model.opset_imports[_CHECK_DOMAIN] = 1
    names = names_in(model)
    for number, replacements in drafted.blocks.items():
        build, kind = _builder_in(model, replacements[0][0].graph, names), int(replacements[0][1].dtype or FLOAT)
        numbers.setdefault(build.graph, []).append(number)
        for old, new in replacements:
            theirs, ours = (build("Cast", x, to=int(FLOAT)) for x in (old, new))
            compared = build("Compare", theirs, ours, number, domain=_CHECK_DOMAIN)
            _insert_after(old, build("Cast", compared, to=kind), theirs)
        if number == forced:
            _take_branches_to(model, build.graph, names)
    tidy(model, drafted.added)
    return list(numbers.values())


def add_rounding_noise(model: ir.Model) -> None:
    """Keeps the stock blocks, and disturbs the last bits of their outputs, by an input that `noise_feeds` gives.

    x + c·x − c·x is x, rounded as coarsely as c·x is. ONNX Runtime lacks the random operators of recent opsets.
    """
    drafted = draft(model)
    coarseness = ir.Value(name=_NOISE_INPUT, type=ir.TensorType(FLOAT), shape=ir.Shape([]))
    model.graph.inputs.append(coarseness)
    names = names_in(model)
    for (output, ours), *_ in drafted.blocks.values():
        build = _builder_in(model, output.graph, names)
        larger = build("Mul", output, build.cast(coarseness, ours.dtype or FLOAT))
        total = build("Add", output, larger)
        _insert_after(output, build("Sub", total, larger), larger, total)
    tidy(model, drafted.added)


def noise_feeds(draws: int) -> list[dict[str, np.ndarray]]:
    """Each changes a number by at most 2e-6 of itself, a little more than another order of summation would."""
    return [{_NOISE_INPUT: np.array(c, np.float32)} for c in np.random.default_rng(0).uniform(20, 30, draws)]
