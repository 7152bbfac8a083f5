"""A mask as a formula of small tensors and thresholds, from which the operator's inputs are made."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ._graph import Builder, Input
from ._shapes import Size


@dataclass(frozen=True)
class Leaf:
    """A value of the graph, which broadcasts to the scores."""

    value: ir.Value
    #: None where nothing needs it.
    shape: tuple[Size, ...] | None = None


@dataclass(frozen=True)
class Threshold:
    """True where positions ≤ bounds. Both are int64, and vary along the keys and the queries respectively."""

    positions: Leaf
    bounds: Leaf


@dataclass(frozen=True)
class Applied:
    """An operator that works element by element."""

    kind: str
    arguments: tuple["Term", ...]
    #: A Cast's type.
    to: int | None = None


Term = np.generic | Leaf | Threshold | Applied
LOWEST, MINUS_INFINITY, ZERO = np.finfo(np.float32).min, np.float32(-np.inf), np.float32(0)
MOST_THRESHOLDS = 2


def applied(kind: str, *arguments: Term) -> Applied:
    return Applied(kind, arguments)


def added(first: Term | None, second: Term) -> Term:
    return second if first is None else applied("Add", first, second)


def with_leaves(term: Term, change: Callable[[Leaf], Leaf]) -> Term:
    if isinstance(term, Applied):
        return Applied(term.kind, tuple(with_leaves(part, change) for part in term.arguments), term.to)
    if isinstance(term, Threshold):
        return Threshold(change(term.positions), change(term.bounds))
    return change(term) if isinstance(term, Leaf) else term


def _thresholds(term: Term) -> Iterator[Threshold]:
    if isinstance(term, Threshold):
        yield term
    elif isinstance(term, Applied):
        for part in term.arguments:
            yield from _thresholds(part)


def _evaluate(build: Builder, term: Term, outcomes: Mapping[Threshold, bool]) -> Any:
    """A number or a value. Logic on known outcomes is done here, so that what it drops is never computed."""
    if isinstance(term, Threshold):
        if term in outcomes:
            return np.bool_(outcomes[term])
        return build("Not", build("Greater", term.positions.value, term.bounds.value))
    if not isinstance(term, Applied):
        return term.value if isinstance(term, Leaf) else term
    parts = [_evaluate(build, part, outcomes) for part in term.arguments]
    if term.kind in ("And", "Or"):
        for known, other in (parts, parts[::-1]):
            if isinstance(known, np.bool_):
                return other if known == (term.kind == "And") else known
    if term.kind == "Add" and any(isinstance(part, np.floating) and part == MINUS_INFINITY for part in parts):
        return MINUS_INFINITY
    if isinstance(parts[0], np.generic):
        if term.kind == "Where":
            return parts[1] if parts[0] else parts[2]
        if term.kind == "Not":
            return np.bool_(not parts[0])
        if term.to is not None:
            return parts[0].astype(ir.DataType(term.to).numpy())
    return build(term.kind, *parts, to=term.to)


def mask_inputs(build: Builder, bias: Term | None) -> list[Input]:
    """The operator's four tables, and its thresholds. Any past the second are computed in full."""
    if bias is None:
        return []
    thresholds = list(dict.fromkeys(_thresholds(bias)))[:MOST_THRESHOLDS]
    tables: list[Input] = [None] * (1 << MOST_THRESHOLDS)
    for table in range(1 << len(thresholds)):
        tables[table] = _evaluate(build, bias, {one: bool(table >> bit & 1) for bit, one in enumerate(thresholds)})
    return tables + [leaf.value for one in thresholds for leaf in (one.positions, one.bounds)]
