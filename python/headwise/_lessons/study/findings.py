"""Tests the usual claims about this experiment against the runs. No verdict is written in advance."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from . import reasons
from .runs import EARLY_INTERVAL, Grid, Run, steps

HELD, NOT_HELD, UNCLEAR = "held", "not held", "unclear"
#: Accuracies closer than this count as equal.
ACCURACY_MARGIN = 0.005

Measure = Callable[[Run], float]


class Finding(NamedTuple):
    claim: str
    verdict: str
    #: What would make it hold.
    test: str
    evidence: str
    #: Of one that did not hold.
    why: str = ""


def accuracy(run: Run) -> float:
    return run.test_accuracy


def _order(first: Sequence[float], second: Sequence[float], margin: float) -> int | None:
    """−1 or 1 if every seed of one is beyond every seed of the other, 0 if all are within the margin, else None."""
    if math.isinf(min(first)) and math.isinf(min(second)):
        return None
    difference = statistics.fmean(first) - statistics.fmean(second)
    if abs(difference) > margin and (max(first) < min(second) or min(first) > max(second)):
        return 1 if difference > 0 else -1
    return 0 if max(*first, *second) - min(*first, *second) <= margin else None


def _is_lower(pairs: Iterable[tuple[list[Run], list[Run]]], measure: Measure, margin: float) -> str:
    """Whether the first of every pair is the lower."""
    orders = [_order(list(map(measure, first)), list(map(measure, second)), margin) for first, second in pairs]
    if any(order in (0, 1) for order in orders):
        return NOT_HELD
    return HELD if orders and None not in orders else UNCLEAR


def _by_seeds(outcomes: Sequence[bool]) -> str:
    return UNCLEAR if len(set(outcomes)) != 1 else HELD if outcomes[0] else NOT_HELD


def spread(runs: list[Run], measure: Measure, style: str) -> str:
    """The mean, and the range over seeds."""
    values = list(map(measure, runs))
    mean, low, high = (
        "never" if math.isinf(x) else format(x, style) for x in (statistics.fmean(values), min(values), max(values))
    )
    return mean if low == high else f"{low} to {high}" if mean == "never" else f"{mean} ({low} to {high})"


def _each(groups: dict[int, list[Run]], label: str, measure: Measure, style: str) -> str:
    return ". ".join(f"{label.format(key)}: {spread(runs, measure, style)}" for key, runs in groups.items()) + "."


def _fastest(grid: Grid) -> Finding:
    groups = grid.by_heads
    pairs = [(groups[a], groups[b]) for a in (2, 4) if a in groups for b in groups if b not in (2, 4)]
    return Finding(
        "2 and 4 heads learn fastest",
        _is_lower(pairs, steps, EARLY_INTERVAL / 2),
        "Both reach 99% validation accuracy in fewer steps than every other count.",
        "Steps, by heads. " + _each(groups, "With {}", steps, ".0f"),
    )


def _parameters(grid: Grid) -> Finding:
    return Finding(
        "More heads add parameters",
        _is_lower(pairwise(grid.by_heads.values()), lambda run: run.parameters, 0),
        "The count rises with each step in heads.",
        "Parameters, by heads. " + _each(grid.by_heads, "With {}", lambda run: run.parameters, ",.0f"),
    )


def _specialisation(grid: Grid) -> Finding:
    weights = "; ".join(f"seed {run.seed}: {', '.join(f'{w:.2f}' for w in run.previous)}" for run in grid.baseline)
    return Finding(
        "One head specialises on the previous token",
        _by_seeds([2 * max(run.previous) > max(sum(run.previous), 1) for run in grid.baseline]),
        "Of 4 heads, one puts over half its weight there, and more than the other three together.",
        f"Each head's weight on the previous token, for {weights}.",
    )


def _redundancy(grid: Grid) -> Finding:
    claim = "8 heads are redundant"
    test = "They are no more accurate than 4, and pruning them to 4 costs under one point."
    eight = grid.by_heads.get(8)
    if not eight:
        return Finding(claim, UNCLEAR, test, "The grid has no run with 8 heads.")
    no_gain = [a.test_accuracy <= b.test_accuracy + ACCURACY_MARGIN for a, b in zip(eight, grid.baseline, strict=True)]
    prunable = [run.pruned[4] > run.test_accuracy - 0.01 for run in eight]
    evidence = (
        f"Test accuracy is {spread(eight, accuracy, '.2%')} with 8 heads, "
        f"{spread(grid.baseline, accuracy, '.2%')} with 4, "
        f"and {spread(eight, lambda run: run.pruned[4], '.2%')} with 8 pruned to 4 and not trained again."
    )
    return Finding(claim, _by_seeds([a and b for a, b in zip(no_gain, prunable, strict=True)]), test, evidence)


def _order_without_positions(grid: Grid) -> Finding:
    having, lacking = grid.baseline, grid.without_positions
    is_undertrained = min(map(accuracy, having)) < 0.9 and max(map(accuracy, lacking)) < 0.3
    return Finding(
        "Without positions, order cannot be learned",
        UNCLEAR if is_undertrained else _by_seeds([run.test_accuracy < 0.3 for run in lacking]),
        "Test accuracy stays under 30%, where the same model with positions passes 90%.",
        f"It is {spread(lacking, accuracy, '.1%')} without, and {spread(having, accuracy, '.1%')} with. Chance is 5%.",
    )


def _structure(run: Run) -> float:
    """In a map averaged over samples, only a preference for places is left."""
    return float(run.maps.max(axis=-1).mean())


def _maps_without_positions(grid: Grid) -> Finding:
    having, lacking = grid.baseline, grid.without_positions
    return Finding(
        "Without positions, the maps are disorganised",
        _is_lower([(lacking, having)], _structure, 0.1),
        "In maps averaged over samples, a row's largest weight is lower by 0.1 or more.",
        f"It is {spread(lacking, _structure, '.2f')} without, and {spread(having, _structure, '.2f')} with. "
        f"An even map has {1 / having[0].setup.length:.2f}.",
    )


def _speed_by_length(grid: Grid) -> Finding:
    return Finding(
        "Longer sequences learn more slowly",
        _is_lower(pairwise(grid.by_length.values()), steps, EARLY_INTERVAL / 2),
        "Steps to 99% rise with each length.",
        _each(grid.by_length, "At length {}", steps, ".0f"),
    )


def _spread_by_length(grid: Grid) -> Finding:
    return Finding(
        "Longer sequences spread attention",
        _is_lower(pairwise(grid.by_length.values()), lambda run: run.entropy, 0.05),
        "The heads' mean entropy, in nats, rises with each length.",
        _each(grid.by_length, "At length {}", lambda run: run.entropy, ".2f"),
    )


def _plateau(grid: Grid) -> Finding:
    shortest, *longer = grid.by_length.values()
    return Finding(
        "Longer sequences plateau lower",
        _is_lower([(longer[-1], shortest)], accuracy, ACCURACY_MARGIN) if longer else UNCLEAR,
        "Test accuracy is half a point lower at the longest than at the shortest.",
        _each(grid.by_length, "At length {}", accuracy, ".2%"),
    )


#: What tests each claim, and what explains it if it does not hold.
_CLAIMS = (
    (_fastest, reasons.fastest),
    (_parameters, reasons.parameters),
    (_specialisation, reasons.specialisation),
    (_redundancy, reasons.redundancy),
    (_order_without_positions, reasons.order_without_positions),
    (_maps_without_positions, reasons.maps_without_positions),
    (_speed_by_length, reasons.speed_by_length),
    (_spread_by_length, reasons.spread_by_length),
    (_plateau, reasons.plateau),
)


def findings(grid: Grid) -> list[Finding]:
    found = ((test(grid), explain) for test, explain in _CLAIMS)
    return [x._replace(why=explain(grid)) if x.verdict == NOT_HELD else x for x, explain in found]
