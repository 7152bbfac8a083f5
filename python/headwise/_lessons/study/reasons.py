"""Why a claim failed. Each reason is given only where the runs show it."""

import math
from itertools import pairwise
from statistics import fmean

import numpy as np

from .runs import WIDTH, Grid, Run, steps

#: Maps that correlate by this much count as one pattern.
_ALIKE = 0.8


def _correlation(runs: list[Run]) -> float:
    """The mean correlation between the maps of two heads of one run."""
    return fmean(
        np.corrcoef(run.maps.reshape(run.setup.heads, -1))[np.triu_indices(run.setup.heads, 1)].mean() for run in runs
    )


def _on_previous(runs: list[Run]) -> float:
    return fmean(fmean(run.previous) for run in runs)


def _how_heads_differ(runs: list[Run]) -> str:
    correlation, heads = _correlation(runs), runs[0].setup.heads
    if correlation >= _ALIKE:
        return f"The {heads} heads all learn the same pattern: their maps correlate by {correlation:.2f}."
    return f"The {heads} heads learn different patterns: their maps correlate by only {correlation:.2f}."


def fastest(grid: Grid) -> str:
    groups = grid.by_heads
    best = min(groups, key=lambda count: fmean(map(steps, groups[count])))
    weights = ", ".join(f"{_on_previous(runs):.2f} with {count}" for count, runs in groups.items())
    most = groups[max(groups)]
    text = (
        f"The fewest steps are with {best}. The task asks one thing of attention, the previous token, and a head's "
        f"mean weight there is {weights}. {_how_heads_differ(most)}"
    )
    if best == min(groups) and _correlation(most) >= _ALIKE:
        text += f" So more heads add no second question. They split the width, {WIDTH}, and each learns the one again."
    return text


def parameters(grid: Grid) -> str:
    def count(run: Run) -> int:
        names = ("query_weight", "key_weight", "value_weight", "output_weight")
        return sum(x.size for name, x in run.model.weights().items() if name.endswith(names))

    sizes = "; ".join(f"{heads} of size {WIDTH // heads}, {count(runs[0]):,}" for heads, runs in grid.by_heads.items())
    return (
        f"Heads share the width out, so more heads are smaller ones. The four projections' weights, by heads: {sizes}."
    )


def specialisation(grid: Grid) -> str:
    runs = grid.baseline
    largest, mean = fmean(max(run.previous) for run in runs), _on_previous(runs)
    text = f"{_how_heads_differ(runs)} The strongest puts {largest:.2f} there, and the mean is {mean:.2f}."
    if _correlation(runs) >= _ALIKE:
        text += (
            " Every head gains from finding that token, and nothing in the loss rewards one for leaving it to another."
        )
    return text


def redundancy(grid: Grid) -> str:
    eight = grid.by_heads[8]
    kept = {count: fmean(run.pruned[count] for run in eight) for count in (8, 6, 4, 2)}
    if kept[4] > kept[8] - 0.01:
        gain = kept[8] - fmean(run.test_accuracy for run in grid.baseline)
        return f"Half can be pruned, but with this much training 8 heads end {100 * gain:.1f} points above 4."
    curve = ", ".join(f"{value:.0%} with {count}" for count, value in kept.items())
    return (
        f"{_how_heads_differ(eight)} But to look at the same place is not to carry the same thing: each passes on only "
        f"{WIDTH // 8} of the {WIDTH} numbers, and the later layers have learned to use them all. Accuracy is {curve}."
    )


def order_without_positions(grid: Grid) -> str:
    reached = fmean(run.test_accuracy for run in grid.without_positions)
    return f"It reaches {reached:.0%} by guessing from which tokens the sequence holds, which needs no order."


def maps_without_positions(grid: Grid) -> str:
    return (
        f"The model with positions has little order of its own yet: its heads put {_on_previous(grid.baseline):.2f} on "
        f"the previous token, against {_on_previous(grid.without_positions):.2f} without. More epochs may part them."
    )


def _smallest_rise(means: dict[int, float]) -> tuple[int, int]:
    return min(pairwise(means), key=lambda pair: np.nan_to_num(means[pair[1]] - means[pair[0]], nan=math.inf))


def speed_by_length(grid: Grid) -> str:
    means = {length: fmean(map(steps, runs)) for length, runs in grid.by_length.items()}
    short, long = _smallest_rise(means)
    return (
        f"From length {short} to {long} the steps go from {means[short]:.0f} to {means[long]:.0f}. There are more keys "
        f"to choose from, but a step also holds {long / short:.2g} times as many tokens to learn from."
    )


def spread_by_length(grid: Grid) -> str:
    groups = grid.by_length
    short, long = _smallest_rise({length: fmean(run.entropy for run in runs) for length, runs in groups.items()})
    return (
        f"The heads put {_on_previous(groups[short]):.2f} on the previous token at length {short}, and "
        f"{_on_previous(groups[long]):.2f} at {long}: the added keys draw too little weight to show."
    )


def plateau(grid: Grid) -> str:
    longest = max(grid.by_length)
    runs = grid.by_length[longest]
    reached, total = max(map(steps, runs)), runs[0].curve[-1]["step"]
    if math.isinf(reached):
        shortest = fmean(run.test_accuracy for run in grid.by_length[min(grid.by_length)])
        return f"No plateau is reached in {total} steps, and the shortest has got only to {shortest:.1%} itself."
    return (
        f"The rule is exact, and the same at every length, so length only delays it: at {longest} every seed passes "
        f"99% by step {reached:.0f} of {total:,}."
    )
