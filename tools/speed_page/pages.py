"""Fills the templates in this folder with the figures of docs/speed.json."""

import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from headwise._diagnostics.bench.render import duration, mib
from headwise._io.files import write_text
from headwise._io.plots import COLOURS, save_figure

ROOT = Path(__file__).parents[2]
DATA = ROOT / "docs/speed.json"
Row = dict[str, Any]

#: A ratio below this is listed as a loss.
_LOSS = 0.98
#: Each host's usual job, and one that suits Headwise: a table, a pattern for its row, and the README's words.
_HEADLINES = {
    "Ollama": (
        ("ollama", "short.*f16", "Answer a short question"),
        ("ollama", "reads.*f16", "Read a prompt of 5,800 tokens"),
    ),
    "Ollama, `q8_0` cache": (
        ("ollama", "short.*q8_0", "Answer a short question"),
        ("ollama", "reads.*q8_0", "Read a prompt of 5,800 tokens"),
    ),
    "llama.cpp": (
        ("decoders", "8B writes, 128 .*f16", "Generate after 128 tokens"),
        ("decoders", "8B writes, 32,768 .*f16", "Generate after 32,768 tokens"),
    ),
    "transformers, embedding": (
        ("models", "encode", "sentence-transformers' `encode`"),
        ("models", "MiniLM inference, 29%", "Embed a batch that is 71% padding"),
    ),
    "ONNX Runtime": (
        ("onnx", "MiniLM, 100%.*32 × 128", "Embed a batch with no padding"),
        ("onnx", "MiniLM, 9%", "Embed sentences padded as Chroma pads them"),
    ),
    "transformers, generation": (
        ("model", "generates", "Continue a short prompt"),
        ("model", "Headwise's cache", "Generate after 8,192 tokens"),
    ),
    "transformers, training": (
        ("models", "training, 100%", "Train on a batch with no padding"),
        ("models", "training, 29%", "Train on a batch that is 71% padding"),
    ),
}


def _matching(rows: list[Row], pattern: str) -> list[Row]:
    return [row for row in rows if re.search(pattern, f"{row['name']}, {row['shape']}")]


def _headlines(tables: dict[str, list[Row]]) -> dict[str, list[tuple[str, float]]]:
    return {
        host: [(words, _matching(tables[table], pattern)[0]["speedup"]) for table, pattern, words in jobs]
        for host, jobs in _HEADLINES.items()
        if jobs[0][0] in tables
    }


def _losses(tables: dict[str, list[Row]]) -> Iterator[tuple[Row, str, float]]:
    """Each with the library that won. The tiny calls have a table of their own, and the statistics have no peer."""
    for table, rows in tables.items():
        for row in rows if table not in ("tiny", "stats") else ():
            ratios = {row.get("fastest_peer"): row.get("speedup", 1)} | row.get("aside_speedups", {})
            yield from ((row, peer, x) for peer, x in ratios.items() if x < _LOSS and not peer.startswith("Own"))


def _roughly(ratio: float) -> str:
    """Rounding must not hide a loss."""
    return f"{ratio:.{2 if ratio < _LOSS else 1}f}×"


def _times(ratio: float | None) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}×" if ratio else ""


def page_texts(root: Path = ROOT) -> dict[Path, str]:
    """What docs/speed.md and the README should hold."""
    run, tables = json.loads((root / "docs/speed.json").read_bytes()).values()
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters |= {
        "times": _times,
        "roughly": _roughly,
        "duration": duration,
        "mib": mib,
        "percent": "{:.0%}".format,
        "whole": "{:,.0f}".format,
        "matching": _matching,
        "mean": lambda rows: _times(statistics.geometric_mean(row["speedup"] for row in rows)),
    }
    values = {"run": run, "tables": tables, "headlines": _headlines(tables), "losses": list(_losses(tables))}
    page, block = (templates.get_template(x).render(values, loss=_LOSS, zip=zip) for x in ("speed.md", "readme.md"))
    start, rest = (root / "README.md").read_text("utf-8").split("<!-- speed table: start -->\n")
    readme = f"{start}<!-- speed table: start -->\n{block}{rest[rest.index('<!-- speed table: end -->') :]}"
    return {root / "docs/speed.md": page, root / "README.md": readme}


def _draw(headlines: dict[str, list[tuple[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 0.6 * len(headlines) + 1), layout="constrained")
    axes = figure.add_subplot()
    for index, (label, colour) in enumerate((("a usual job", "0.7"), ("a job that suits Headwise", COLOURS[0]))):
        jobs = [pair[index] for pair in headlines.values()]
        places = [place + 0.4 * index - 0.2 for place in range(len(jobs))]
        axes.barh(places, [ratio - 1 for _, ratio in jobs], 0.38, left=1, color=colour, label=label)
        for place, (job, ratio) in zip(places, jobs, strict=True):
            axes.text(max(ratio, 1), place, f"  {_roughly(ratio)}  {job}".replace("`", ""), va="center", fontsize=9)
    axes.set_yticks(range(len(headlines)), [host.replace("`", "") for host in headlines])
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.8, axes.get_xlim()[1] * 16)
    axes.set_xticks([1, 2, 4, 8, 16], ["1×", "2×", "4×", "8×", "16×"])
    axes.set_xlabel("speed of the whole job with Headwise, on a logarithmic scale (1× is no gain)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    save_figure(figure, path, 110)


def write_pages(root: Path = ROOT) -> None:
    for path, text in page_texts(root).items():
        write_text(path, text)
    _draw(_headlines(json.loads((root / "docs/speed.json").read_bytes())["tables"]), root / "docs/jobs.png")
