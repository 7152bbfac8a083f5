"""Goes through a model, and puts our operator in the place of each attention."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ._chains import rewrite_chain
from ._graph import FLOAT, Builder, LeaveAloneError, NotAttentionError, is_used, producer
from ._microsoft import MICROSOFT, rewrite_grouped, rewrite_multi_head, rewrite_projected
from ._node import DOMAIN, Replacements
from ._shapes import shape_of
from ._standard import rewrite_standard

_RULES: dict[tuple[str, str], Callable[[Builder, ir.Node], Replacements]] = {
    ("", "Softmax"): rewrite_chain,
    ("", "Attention"): rewrite_standard,
    (MICROSOFT, "Attention"): rewrite_projected,
    (MICROSOFT, "MultiHeadAttention"): rewrite_multi_head,
    (MICROSOFT, "GroupQueryAttention"): rewrite_grouped,
}


@dataclass
class Report:
    rewritten: int = 0
    #: Blocks that were ours before.
    present: int = 0
    #: Counts by reason: of what may be attention, and of softmaxes that are not.
    left: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)


def _rewrite_node(build: Builder, node: ir.Node) -> Replacements:
    rule = _RULES.get((node.domain, node.op_type))
    if rule is None:
        raise LeaveAloneError(f"it is a {node.op_type}, which Headwise does not take")
    if build.opset < (9 if rule is rewrite_chain else 11):
        raise LeaveAloneError(f"the model's opset, {build.opset}, is too old")
    return rule(build, node)


def _infer_shapes(model: ir.Model) -> None:
    """The graphs' inputs and outputs stay as they were declared."""
    declared = [(value, value.shape) for graph in model.graphs() for value in (*graph.inputs, *graph.outputs)]
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        value.shape = shape
    for node in model.graph.all_nodes():
        for value in node.outputs[:1]:
            shape_of(value)


def _substitute(old: ir.Value, new: ir.Value) -> None:
    """Its name stays, since it may be an output."""
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, old.name = old.name, new.name


def _remove_unused(graph: ir.Graph, candidates: set[ir.Node]) -> None:
    """What only the replaced nodes needed. Whatever else the graph has stays."""
    for node in reversed(graph):
        if node in candidates and not any(map(is_used, node.outputs)):
            inputs = [value for value in node.inputs if value is not None]
            graph.remove(node, safe=True)
            candidates.update(source for value in inputs if (source := value.producer()))
            for value in inputs:
                if value.is_initializer() and value.graph and not is_used(value) and not value.is_graph_input():
                    del value.graph.initializers[str(value.name)]


def _build_replacements(model: ir.Model) -> tuple[Report, Replacements, set[ir.Node]]:
    """Adds nodes, which it also gives, and changes none. So each block is matched against the original."""
    in_functions = (node.op_type for body in model.functions.values() for node in body.all_nodes())
    if any(kind == "Softmax" or "Attention" in kind for kind in in_functions):
        passes.InlinePass()(model)
    _infer_shapes(model)
    graphs = list(model.graphs())
    names = {name for graph in graphs for name in ir.convenience.create_value_mapping(graph)}
    report, replacements, added = Report(), Replacements(), set[ir.Node]()
    for graph in graphs:
        nodes = list(graph)
        build = Builder(graph, model.opset_imports.get("", 0), names)
        for node in nodes:
            if node.domain == DOMAIN:
                report.present += node.op_type == "Attention"
            elif (node.domain, node.op_type) in _RULES or "Attention" in node.op_type:
                try:
                    replacements += [(old, build.nameable(new)) for old, new in _rewrite_node(build, node)]
                    report.rewritten += 1
                except LeaveAloneError as reason:
                    (report.others if isinstance(reason, NotAttentionError) else report.left)[str(reason)] += 1
        replacements += [(old, build.nameable(new)) for old, new in build.shapes.items()]
        added.update(list(graph)[len(nodes) :])
    if report.rewritten:
        model.opset_imports[DOMAIN] = 1
    return report, replacements, added


def _tidy(model: ir.Model, candidates: set[ir.Node]) -> None:
    model.graph.sort()
    for graph in reversed(list(model.graphs())):
        _remove_unused(graph, candidates)


def rewrite(model: ir.Model) -> Report:
    """In place."""
    report, replacements, added = _build_replacements(model)
    for old, new in replacements:
        _substitute(old, new)
    _tidy(model, added | {source for old, _ in replacements if (source := old.producer())})
    return report


def put_side_by_side(model: ir.Model) -> None:
    """Keeps each block, and feeds ours the same. The outputs become the main graph's blocks', in pairs."""
    _, replacements, added = _build_replacements(model)
    model.graph.outputs.clear()
    for old, new in replacements:
        if old.graph is model.graph and not producer(old, "Shape"):
            old.dtype = new.dtype = FLOAT
            model.graph.outputs.extend((old, new))
    _tidy(model, added)
