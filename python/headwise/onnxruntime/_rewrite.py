"""Goes through a model, and puts our operator in the place of each attention."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx.defs import SchemaError, get_schema
from onnx_ir.passes import common as passes

from .._engine.fallback import FALLS_BACK
from ._chains import rewrite_chain
from ._graph import (
    MICROSOFT,
    Builder,
    LeaveAloneError,
    NotAttentionError,
    names_in,
    opset_of,
    optional_argument,
    substitute,
    tidy,
)
from ._inference import infer_shapes
from ._microsoft import rewrite_grouped, rewrite_multi_head, rewrite_projected, rewrite_quantized
from ._node import DOMAIN, KEPT_INPUT, Replacements, is_our_attention
from ._standard import rewrite_standard
from ._unpad import KeepPaddingError, leave_out_padding

NO_ATTENTION = "this ONNX model has no attention that Headwise can find"
_RULES: dict[tuple[str, str], Callable[[Builder, ir.Node], Replacements]] = {
    ("", "Softmax"): rewrite_chain,
    ("", "Attention"): rewrite_standard,
    (MICROSOFT, "Attention"): rewrite_projected,
    (MICROSOFT, "QAttention"): rewrite_quantized,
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
    is_unpadded: bool = False
    #: Why the padding is still computed, though it was to be left out.
    padding_reason: str | None = None
    #: Why the model was not even rewritten.
    failure: str | None = None

    @property
    def served(self) -> int:
        return self.rewritten + self.present

    def fallbacks(self) -> dict[str, str]:
        """Each reason with its outcome."""
        if not (self.served or self.left):
            return {self.failure or NO_ATTENTION: FALLS_BACK}
        reasons = {f"an attention block stays with ONNX Runtime, since {reason}": FALLS_BACK for reason in self.left}
        if self.padding_reason:
            reasons[f"the model keeps its padding, since {self.padding_reason}"] = "cannot skip the padding"
        return reasons


@dataclass
class Draft:
    """Our nodes, which stand beside the model's own and are not used yet."""

    report: Report = field(default_factory=Report)
    #: By each block's number.
    blocks: dict[int, Replacements] = field(default_factory=dict)
    #: Of Shape nodes that would keep a bypassed tensor alive.
    shapes: Replacements = field(default_factory=list)
    added: set[ir.Node] = field(default_factory=set)


def may_be_attention(kind: str) -> bool:
    return kind == "Softmax" or "Attention" in kind


def _rewrite_node(build: Builder, node: ir.Node) -> Replacements:
    rule = _RULES.get((node.domain, node.op_type))
    if rule is None:
        raise LeaveAloneError(f"it is a {node.op_type}, which Headwise does not take")
    if build.opset < (9 if rule is rewrite_chain else 11):
        raise LeaveAloneError(f"the model's opset, {build.opset}, is too old")
    return rule(build, node)


def _has_same_operators(body: ir.Function, domain: str, version: int) -> bool:
    """Whether the body's nodes of a domain mean the same at another version of it."""
    kinds = {node.op_type for node in body.all_nodes() if node.domain == domain}
    try:
        found = (
            {get_schema(kind, own, domain).since_version for own in (version, body.opset_imports[domain])}
            for kind in kinds
        )
        return all(len(versions) == 1 for versions in found)
    except SchemaError:
        return False


def _inline_functions(model: ir.Model) -> None:
    """A function may import another opset than its model, if that changes none of its operators."""
    for body in model.functions.values():
        for domain, own in body.opset_imports.items():
            version = model.opset_imports.get(domain, own)
            if version != own and _has_same_operators(body, domain, version):
                body.opset_imports[domain] = version
    passes.InlinePass()(model)


def draft(model: ir.Model, excluded: Mapping[int, str] | None = None) -> Draft:
    """Adds nodes, and changes none. So each block is matched against the original.

    `excluded` has the reasons to leave some blocks, by their numbers in an earlier draft of the same model.
    """
    if any(may_be_attention(node.op_type) for body in model.functions.values() for node in body.all_nodes()):
        _inline_functions(model)
    opset, graphs, names = opset_of(model), list(model.graphs()), names_in(model)
    infer_shapes(model, opset)
    result, numbers = Draft(), itertools.count()
    report = result.report
    for graph in graphs:
        nodes = list(graph)
        build = Builder(graph, opset, names)
        for node in nodes:
            if node.domain == DOMAIN:
                report.present += is_our_attention(node)
            elif (node.domain, node.op_type) in _RULES or "Attention" in node.op_type:
                number = next(numbers)
                try:
                    if excluded and number in excluded:
                        raise LeaveAloneError(excluded[number])
                    result.blocks[number] = [(old, build.nameable(new)) for old, new in _rewrite_node(build, node)]
                    report.rewritten += 1
                except LeaveAloneError as reason:
                    (report.others if isinstance(reason, NotAttentionError) else report.left)[str(reason)] += 1
        result.shapes += [(old, build.nameable(new)) for old, new in build.shapes.items()]
        result.added.update(list(graph)[len(nodes) :])
    if report.rewritten:
        model.opset_imports[DOMAIN] = 1
    return result


def rewrite(model: ir.Model, excluded: Mapping[int, str] | None = None, *, unpad: bool = False) -> Report:
    """In place."""
    drafted = draft(model, excluded)
    replacements = [*itertools.chain(*drafted.blocks.values()), *drafted.shapes]
    for old, new in replacements:
        substitute(old, new)
    tidy(model, drafted.added | {source for old, _ in replacements if (source := old.producer())})
    report = drafted.report
    report.is_unpadded = any(is_our_attention(node) and optional_argument(node, KEPT_INPUT) for node in model.graph)
    if unpad and not report.is_unpadded:
        try:
            leave_out_padding(model)
            report.is_unpadded = True
        except KeepPaddingError as reason:
            report.padding_reason = str(reason)
    return report
