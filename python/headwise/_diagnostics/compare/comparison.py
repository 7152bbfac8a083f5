"""Contenders that take turns, and how far apart their results are."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .runner import Outcome

Announce = Callable[[str], None]
#: Runs the job once more.
Contender = Callable[[], Outcome]
_REST_SECONDS = 0.15
_BUDGET_SECONDS = 20


@dataclass
class Comparison:
    task: str
    stock: Outcome
    ours: Outcome

    @property
    def speedup(self) -> float:
        return self.stock.seconds / self.ours.seconds

    @property
    def difference(self) -> float:
        return float(differences(self.ours.outputs, self.stock.outputs).max(initial=0))


def rest() -> None:
    """The threads of the last contender's process spin for a while after its run."""
    time.sleep(_REST_SECONDS)


def timed(
    contenders: Mapping[str, Contender], first: Mapping[str, Outcome], rounds: int, announce: Announce
) -> dict[str, Outcome]:
    """The median of runs in turn, for about 20 seconds. Where one round takes longer, the `first` runs count."""
    rounds = min(rounds, int(_BUDGET_SECONDS / sum(outcome.seconds for outcome in first.values())))
    runs: dict[str, list[Outcome]] = {name: [] if rounds else [outcome] for name, outcome in first.items()}
    for done in range(rounds):
        announce(f"round {done + 1} of {rounds}")
        for name, contender in contenders.items():
            rest()
            runs[name].append(replace(contender(), outputs=[]))
    return {
        name: replace(
            first[name],
            seconds=statistics.median(run.seconds for run in own),
            stages={stage: statistics.median(run.stages[stage] for run in own) for stage in first[name].stages},
            peak_megabytes=own[-1].peak_megabytes,
        )
        for name, own in runs.items()
    }


def compare(task: str, stock: Contender, ours: Contender, rounds: int, announce: Announce) -> Comparison:
    contenders, first = {"without": stock, "with": ours}, {}
    for name, contender in contenders.items():
        announce(f"{task}, {name} Headwise")
        first[name] = contender()
    return Comparison(task, *timed(contenders, first, rounds, announce).values())


def _relative_difference(ours: Any, theirs: Any) -> float:
    if isinstance(theirs, list):  # A sequence of tensors.
        return float(differences(ours, theirs).max(initial=0)) if len(ours) == len(theirs) else np.inf
    if not (isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf"):
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    actual, expected = ours.astype(np.float64), theirs.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.linalg.norm(actual[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) + 1e-30)
    return np.inf if np.isnan(error) else float(error)


def differences(ours: Sequence[Any], theirs: Sequence[Any]) -> np.ndarray:
    """The relative one of each output. It is infinite if they differ in where they are finite."""
    return np.array([_relative_difference(*pair) for pair in zip(ours, theirs, strict=True)])
