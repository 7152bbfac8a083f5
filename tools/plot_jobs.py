"""Draws docs/jobs.png from the README's table of whole jobs."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from headwise._io.plots import COLOURS, save_figure

ROOT = Path(__file__).parents[1]


def main() -> None:
    rows = re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+)× \|$", (ROOT / "README.md").read_text(), re.M)
    ratios = [float(ratio) for *_, ratio in rows]
    figure = Figure(figsize=(9, 0.3 * len(rows) + 0.7), layout="constrained")
    axes = figure.add_subplot()
    labels = [f"{host}: {job}".replace("`", "") for host, job, _ in rows]
    bars = axes.barh(labels, ratios, color=[COLOURS[0] if ratio >= 1.5 else "0.7" for ratio in ratios])
    axes.bar_label(bars, [f"{ratio}×" for *_, ratio in rows], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("speed of the whole job, over the host's own")
    axes.spines[["top", "right"]].set_visible(False)
    save_figure(figure, ROOT / "docs/jobs.png", 110)


if __name__ == "__main__":
    main()
