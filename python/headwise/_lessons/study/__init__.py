"""The shifted-copy study: runs, findings, figures and a report."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..._inspect.page import png_address, templates
from ..._io.files import atomic_path, check_unnamed, write_text
from ..._io.plots import save_figure
from ..._models import shifted_copy
from .figures import FIGURE_NAMES, figures
from .findings import Finding, accuracy, findings, spread
from .runs import (
    BASELINE,
    EARLY_EPOCHS,
    EARLY_INTERVAL,
    LATE_INTERVAL,
    SAMPLES,
    WIDTH,
    Grid,
    make_sets,
    steps,
    train_all,
)

MOST_LENGTH = 1024
_FILES = (
    *("report.html", "results.json", "baseline.neural", "baseline.safetensors"),
    *(f"{name}.npz" for name in SAMPLES),
    *(f"{name}.png" for name in FIGURE_NAMES),
)


def commands(folder: Path) -> list[str]:
    model, data, page, smaller = (
        shlex.quote(str(folder / name))
        for name in ("baseline.safetensors", "test.npz", "baseline.html", "pruned.safetensors")
    )
    return [
        f"headwise inspect {model} --data {data} -o {page}",
        f"headwise prune {model} --data {data} --keep 2 -o {smaller}",
    ]


def _write_baseline(folder: Path, grid: Grid, source: str) -> None:
    write_text(folder / "baseline.neural", source)
    with atomic_path(folder / "baseline.safetensors") as temporary:  # Which lets the next study recognise it.
        grid.baseline[0].model.save(temporary)
    for name, arrays in make_sets(BASELINE.length).items():
        with atomic_path(folder / f"{name}.npz") as temporary:
            np.savez_compressed(temporary, x=arrays["x"], y=arrays["y"])


def run_study(
    folder: Path,
    heads: list[int],
    lengths: list[int],
    epochs: int,
    seeds: int,
    progress: Callable[[int, int, str], None],
    force: bool = False,
) -> list[Finding]:
    if any(count < 1 or WIDTH % count for count in heads):
        raise ValueError(f"--heads has {heads}; expected counts that divide the model's width, {WIDTH}")
    if not all(2 <= length <= MOST_LENGTH for length in lengths):
        raise ValueError(f"--lengths has {lengths}; expected 2 to {MOST_LENGTH}")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; expected a folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        check_unnamed(folder / name, force=force)
    heads, lengths = sorted(set(heads)), sorted(set(lengths))
    setups = [
        *(BASELINE._replace(heads=count) for count in heads),
        BASELINE,
        BASELINE._replace(positions=False),
        *(BASELINE._replace(length=length) for length in lengths),
    ]
    setups = list(dict.fromkeys(setups))
    grid = Grid(train_all(setups, seeds, epochs, progress), heads, lengths)

    found, source = findings(grid), shifted_copy.source(*BASELINE, epochs)
    results = {
        "epochs": epochs,
        "samples": SAMPLES,
        "findings": [each._asdict() for each in found],
        "runs": [run.to_json() for run in grid.runs],
    }
    write_text(folder / "results.json", json.dumps(results, indent=1))
    _write_baseline(folder, grid, source)
    pictures = {}
    for name, figure in zip(FIGURE_NAMES, figures(grid), strict=True):
        save_figure(figure, folder / f"{name}.png")
        pictures[name] = png_address((folder / f"{name}.png").read_bytes())
    groups = [[run for run in grid.runs if run.setup == setup] for setup in setups]
    rows = [
        (runs[0].setup, runs[0].parameters, spread(runs, steps, ".0f"), spread(runs, accuracy, ".2%"))
        for runs in groups
    ]
    page = templates.get_template("study.html").render(
        title="The shifted-copy study",
        findings=found,
        pictures=pictures,
        rows=rows,
        source=source,
        commands=commands(folder),
        seeds=seeds,
        epochs=epochs,
        samples=SAMPLES,
        schedule=(EARLY_INTERVAL, EARLY_EPOCHS, LATE_INTERVAL),
    )
    write_text(folder / "report.html", page)
    return found
