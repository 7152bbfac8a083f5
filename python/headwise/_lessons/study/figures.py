"""The study's figures. A line is the mean over seeds, and its band their range."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..._io.plots import COLOURS, MAP_COLOURS
from .runs import STEPS_IN_EPOCH, Grid, Run

_STYLES = ("-", "--", "-.", ":")


def _band(axes: Axes, index: int, label: str, x: Any, by_seed: Any, **style: Any) -> None:
    values, colour = np.array(by_seed), COLOURS[index % len(COLOURS)]
    axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2, linewidth=0)
    axes.plot(x, values.mean(axis=0), color=colour, linestyle=_STYLES[index % len(_STYLES)], label=label, **style)
    axes.grid(alpha=0.3)
    axes.legend()


def _as_accuracy(axes: Axes) -> None:
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _curves(title: str, groups: dict[str, list[Run]], whole_accuracy: bool = False) -> Figure:
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, 2)
    for axes, measure in zip(panels, ("accuracy", "loss"), strict=True):
        for index, (label, runs) in enumerate(groups.items()):
            steps = [point["step"] for point in runs[0].curve]
            _band(axes, index, label, steps, [[point[f"validation_{measure}"] for point in run.curve] for run in runs])
        axes.set(xlabel=f"step ({STEPS_IN_EPOCH} in an epoch)", ylabel=f"validation {measure}", xlim=(0, steps[-1]))
    _as_accuracy(panels[0])
    panels[1].set_yscale("log")
    learned = [run.steps_to_99 for runs in groups.values() for run in runs]
    if not whole_accuracy and None not in learned:
        panels[0].set_xlim(0, min(steps[-1], 1.4 * max(filter(None, learned), default=steps[-1])))
    return figure


def _maps(grid: Grid) -> Figure:
    figure = Figure(figsize=(9.5, 4.9), layout="constrained")
    figure.suptitle("Each head's map for seed 0, averaged over test samples")
    panels = figure.subplots(2, grid.baseline[0].setup.heads, sharex=True, sharey=True)
    for row, label, runs in zip(panels, ("with", "without"), (grid.baseline, grid.without_positions), strict=True):
        row[0].set_ylabel(f"{label} positions\nquery")
        for head, axes in enumerate(row):
            image = axes.imshow(runs[0].maps[head], cmap=MAP_COLOURS, vmin=0, vmax=1)
            axes.set(title=f"head {head}" if label == "with" else "", xlabel="" if label == "with" else "key")
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.colorbar(image, ax=panels, label="weight", shrink=0.8)
    return figure


def _pruning(grid: Grid) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    groups = sorted((grid.by_heads | {grid.baseline[0].setup.heads: grid.baseline}).items())
    for index, (heads, runs) in enumerate(groups):
        if runs[0].pruned:
            accuracies = [list(run.pruned.values()) for run in runs]
            _band(axes, index, f"trained with {heads}", list(runs[0].pruned), accuracies, marker="o")
    axes.set(title="D. Pruning, with no further training", xlabel="heads kept", ylabel="test accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_xaxis()
    _as_accuracy(axes)
    return figure


FIGURE_NAMES = ("heads", "positions", "maps", "lengths", "pruning")


def figures(grid: Grid) -> Iterator[Figure]:
    """In the order of FIGURE_NAMES."""
    yield _curves("A. Heads", {f"{count} head{'s' * (count > 1)}": runs for count, runs in grid.by_heads.items()})
    both = {"with positions": grid.baseline, "without": grid.without_positions}
    yield _curves("B. Positional encoding", both, whole_accuracy=True)
    yield _maps(grid)
    yield _curves("C. Length", {f"length {length}": runs for length, runs in grid.by_length.items()})
    yield _pruning(grid)
