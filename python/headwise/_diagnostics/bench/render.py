"""A benchmark's report as terminal tables and as a plot."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from rich.text import Text

from ..._io.plots import COLOURS, plot_curves, save_figure
from .workload import OURS, Row


def duration(seconds: float) -> str:
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * factor:.3g} {unit}"


def mib(megabytes: float) -> str:
    return f"{megabytes * 1e6 / 2**20:,.0f}"


def _limit(row: Row) -> str:
    if row["share_of_read_bandwidth"] is not None:
        return f"{row['share_of_read_bandwidth']:.0%} read"
    return "" if row["share_of_fma_peak"] is None else f"{row['share_of_fma_peak']:.0%} FMA"


def _table(title: str, *columns: str, min_width: int | None = None) -> Table:
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=min_width)


#: What a table may have for each contender beside its time, with the heading and the format of each.
_DETAILS: dict[str, tuple[str, Callable[[float], str]]] = {
    "tokens_per_second": ("Tokens/s", "{:.1f}".format),
    "peak_megabytes": ("Peak MiB", mib),
    "errors": ("Error against float64", "{:.0e}".format),
}


def _times_table(title: str, rows: list[Row]) -> Table:
    details = {key: detail for key, detail in _DETAILS.items() if any(row.get(key) for row in rows)}
    headings = [heading for heading, _ in details.values()]
    rates = ["GFLOP/s", "Of limit"] * any(row["gflops"] or _limit(row) for row in rows)
    result = _table(title, "", "Shape", OURS, *headings, *rates, "Fastest peer", "Its time", *headings, "Speed-up")

    def costs(row: Row, name: str) -> list[str]:
        shown = (show(row[key][name]) if name in row[key] else "" for key, (_, show) in details.items())
        return [duration(row["seconds"][name]), *shown]

    for row in rows:
        own_rates = [f"{row['gflops']:.0f}" if row["gflops"] else "", _limit(row)] if rates else []
        ours, peer = [row["name"], row["shape"], *costs(row, OURS), *own_rates], row["fastest_peer"]
        result.add_row(*ours, *([peer, *costs(row, peer), f"{row['speedup']:.2f}×"] if peer else ["none installed"]))
        for aside, speedup in row["aside_speedups"].items():
            result.add_row(*[""] * len(ours), aside, *costs(row, aside), f"{speedup:.2f}×", style="dim")
        for failed in row["failures"]:
            result.add_row(*[""] * len(ours), failed, "failed", style="red")
    if reasons := {f"{failed} failed: {why}": None for row in rows for failed, why in row["failures"].items()}:
        result.caption, result.caption_justify = Text("\n".join(reasons)), "left"
    return result


def _scaling_table(rows: list[Row]) -> Table:
    real = [f"{count} real" for count in rows[0]["efficiency"]]
    simulated = [f"{count} simulated" for count in rows[0]["simulated_efficiency"]]
    title = (
        "scaling: efficiency by threads. Simulated ones replay the tasks' times, without Python's or waits for memory"
    )
    result = _table(title, "", "Shape", "One thread", *real, *simulated)
    for row in rows:
        shares = [f"{share:.0%}" for share in (*row["efficiency"].values(), *row["simulated_efficiency"].values())]
        result.add_row(row["name"], row["shape"], duration(row["one_thread_seconds"]), *shares)
    return result


def as_table(name: str, table: dict[str, Any]) -> Table | str:
    if table["skipped"]:
        return f"{name}: skipped, since it {table['skipped']}"
    if table["error"]:
        return f"{name}: void, since the results differ"
    if name.endswith("memory"):
        title = f"{name}: peak MiB beyond {'inputs, output and gradients' if name == 'memory' else 'the loaded model'}"
        result = _table(title, "", "Shape", OURS, "PyTorch", min_width=len(title))
        for row in table["rows"]:
            result.add_row(row["name"], row["shape"], *(f"{size:.0f}" for size in row["extra_megabytes"].values()))
        return result
    if name == "scaling":
        return _scaling_table(table["rows"])
    mean = table["geometric_mean"]
    return _times_table(f"{name}: {mean:.2f}× the fastest peer, as a geometric mean" if mean else name, table["rows"])


def hardware(report: dict[str, Any]) -> str:
    return str(report["machine"].get("gpu") or "{processor}, {isa}, {threads} threads".format(**report["machine"]))


def _plot_rates(rows: list[Row], title: str, path: Path) -> None:
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for row in rows:
        for contender, rate in row["tokens_per_second"].items():
            panels.setdefault(f"{row['name']}: tokens a second", {}).setdefault(contender, {})[row["depth"]] = rate
    plot_curves(title, "tokens in the cache", panels, path)


def write_plot(report: dict[str, Any], path: Path) -> None:
    if list(report["tables"]) == ["llama"]:
        _plot_rates(report["tables"]["llama"]["rows"], hardware(report), path)
        return
    rows = [(name, row) for name, table in report["tables"].items() for row in table["rows"] if "seconds" in row]
    has_peers = bool(rows) and all(row["speedup"] for _, row in rows)
    values = [row["speedup"] if has_peers else row["gflops"] or 0 for _, row in rows]
    figure = Figure(figsize=(9, 1.4 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    baseline = 1 if has_peers else 0
    colours = [COLOURS[value < baseline] for value in values]
    bars = axes.barh(range(len(rows)), [value - baseline for value in values], left=baseline, color=colours)
    axes.bar_label(bars, [f"{value:.2f}×" if has_peers else f"{value:.0f}" for value in values], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{name}: {row['name']} ({row['shape']})" for name, row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    if has_peers:
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(0.8, min(values) / 1.6), max(2, max(values) * 1.8))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Headwise's speed over the fastest peer's" if has_peers else "GFLOP/s")
    axes.set_title(hardware(report), fontsize=10)
    save_figure(figure, path)
