"""What the figures share."""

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


def save_figure(figure: Figure, path: Path, dots_per_inch: int = 150) -> None:
    # Publishers refuse the Type 3 fonts that a PDF would get.
    with atomic_path(path) as temporary, rc_context({"pdf.fonttype": 42}):
        figure.savefig(temporary, dpi=dots_per_inch)


def plot_history(history: list[dict[str, Any]], title: str, path: Path) -> None:
    measures = [name for name in ("loss", "accuracy") if history[-1][name] is not None]
    figure = Figure(figsize=(4.5 * len(measures), 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        for label, key, colour in (
            ("training", measure, COLOURS[0]),
            ("validation", f"validation_{measure}", COLOURS[1]),
        ):
            points = [(number, epoch[key]) for number, epoch in enumerate(history, 1) if epoch[key] is not None]
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", color=colour, label=label)
        axes.set(xlabel="epoch", ylabel=measure)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(figure, path)


def colour_scale() -> list[list[int]]:
    """256 colours, as red, green and blue."""
    return [list(map(int, colour[:3])) for colour in colormaps[MAP_COLOURS](range(256), bytes=True)]
