"""What the figures share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .files import atomic_path

#: Okabe and Ito's, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
#: Its lightness rises evenly, so it reads without colour vision too.
MAP_COLOURS = "viridis"
#: The measures that are shares of 1, and so are shown as percentages.
SHARES = ("Accuracy", "Agreement")


def save_figure(figure: Figure, path: Path, dots_per_inch: int = 150) -> None:
    # Publishers refuse the Type 3 fonts that a PDF would get.
    with atomic_path(path) as temporary, rc_context({"pdf.fonttype": 42}):
        figure.savefig(temporary, dpi=dots_per_inch)


def plot_curves(title: str, across: str, panels: Mapping[str, Mapping[str, Mapping[int, float]]], path: Path) -> None:
    """Each panel is a measure, with one or several named curves of its value at each count."""
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for place, (measure, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel=across, ylabel=measure.lower())
        for (name, points), colour in zip(curves.items(), COLOURS, strict=False):
            if points:
                axes.plot(list(points), list(points.values()), marker=".", color=colour, label=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if measure.capitalize() in SHARES:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    save_figure(figure, path)


def plot_history(history: list[dict[str, Any]], title: str, path: Path) -> None:
    def curve(key: str) -> dict[int, float]:
        return {number: epoch[key] for number, epoch in enumerate(history, 1) if epoch[key] is not None}

    measures = (name for name in ("loss", "accuracy") if history[-1][name] is not None)
    panels = {name: {"training": curve(name), "validation": curve(f"validation_{name}")} for name in measures}
    plot_curves(title, "epoch", panels, path)


def colour_scale() -> list[list[int]]:
    """256 colours, as red, green and blue."""
    return [list(map(int, colour[:3])) for colour in colormaps[MAP_COLOURS](range(256), bytes=True)]
