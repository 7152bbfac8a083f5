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


def _finding(grid: Grid, reason: Callable[[Grid], str], claim: str, verdict: str, test: str, evidence: str) -> Finding:
    return Finding(claim, verdict, test, evidence, reason(grid) if verdict == NOT_HELD else "")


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


def _about_heads(grid: Grid) -> Iterable[Finding]:
    groups = grid.by_heads
    pairs = [(groups[a], groups[b]) for a in (2, 4) if a in groups for b in groups if b not in (2, 4)]
    yield _finding(
        grid,
        reasons.fastest,
        "2 and 4 heads learn fastest",
        _is_lower(pairs, steps, EARLY_INTERVAL / 2),
        "Both reach 99% validation accuracy in fewer steps than every other count.",
        "Steps, by heads. " + _each(groups, "With {}", steps, ".0f"),
    )
    counts = list(groups.values())
    yield _finding(
        grid,
        reasons.parameters,
        "More heads add parameters",
        _is_lower(pairwise(counts), lambda run: run.parameters, 0),
        "The count rises with each step in heads.",
        "Parameters, by heads. " + _each(groups, "With {}", lambda run: run.parameters, ",.0f"),
    )
    specialised = [2 * max(run.previous) > max(sum(run.previous), 1) for run in grid.baseline]
    weights = "; ".join(f"seed {run.seed}: {', '.join(f'{w:.2f}' for w in run.previous)}" for run in grid.baseline)
    yield _finding(
        grid,
        reasons.specialisation,
        "One head specialises on the previous token",
        _by_seeds(specialised),
        "Of 4 heads, one puts over half its weight there, and more than the other three together.",
        f"Each head's weight on the previous token, for {weights}.",
    )
    yield _redundancy(grid)


def _redundancy(grid: Grid) -> Finding:
    claim, test = (
        "8 heads are redundant",
        "They are no more accurate than 4, and pruning them to 4 costs under one point.",
    )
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
    return _finding(
        grid,
        reasons.redundancy,
        claim,
        _by_seeds([a and b for a, b in zip(no_gain, prunable, strict=True)]),
        test,
        evidence,
    )


def _structure(run: Run) -> float:
    """In a map averaged over samples, only a preference for places is left."""
    return float(run.maps.max(axis=-1).mean())


def _about_positions(grid: Grid) -> Iterable[Finding]:
    having, lacking = grid.baseline, grid.without_positions
    if min(map(accuracy, having)) < 0.9 and max(map(accuracy, lacking)) < 0.3:
        verdict = UNCLEAR
    else:
        verdict = _by_seeds([run.test_accuracy < 0.3 for run in lacking])
    yield _finding(
        grid,
        reasons.order_without_positions,
        "Without positions, order cannot be learned",
        verdict,
        "Test accuracy stays under 30%, where the same model with positions passes 90%.",
        f"It is {spread(lacking, accuracy, '.1%')} without, and {spread(having, accuracy, '.1%')} with. Chance is 5%.",
    )
    yield _finding(
        grid,
        reasons.maps_without_positions,
        "Without positions, the maps are disorganised",
        _is_lower([(lacking, having)], _structure, 0.1),
        "In maps averaged over samples, a row's largest weight is lower by 0.1 or more.",
        f"It is {spread(lacking, _structure, '.2f')} without, and {spread(having, _structure, '.2f')} with. "
        f"An even map has {1 / having[0].setup.length:.2f}.",
    )


def _about_lengths(grid: Grid) -> Iterable[Finding]:
    groups = list(grid.by_length.values())
    rising = list(pairwise(groups))
    for reason, claim, test, measure, margin, style, pairs in (
        (
            reasons.speed_by_length,
            "learn more slowly",
            "Steps to 99% rise with each length.",
            steps,
            EARLY_INTERVAL / 2,
            ".0f",
            rising,
        ),
        (
            reasons.spread_by_length,
            "spread attention",
            "The heads' mean entropy, in nats, rises with each length.",
            lambda run: run.entropy,
            0.05,
            ".2f",
            rising,
        ),
        (
            reasons.plateau,
            "plateau lower",
            "Test accuracy is half a point lower at the longest than at the shortest.",
            accuracy,
            ACCURACY_MARGIN,
            ".2%",
            [(groups[-1], groups[0])][: len(rising)],
        ),
    ):
        evidence = _each(grid.by_length, "At length {}", measure, style)
        yield _finding(grid, reason, f"Longer sequences {claim}", _is_lower(pairs, measure, margin), test, evidence)


def findings(grid: Grid) -> list[Finding]:
    return [*_about_heads(grid), *_about_positions(grid), *_about_lengths(grid)]
