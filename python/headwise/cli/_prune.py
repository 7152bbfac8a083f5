import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from .._inspect.records import attention_nodes
from .._io.log import log
from .._models.model import Model, check_model_path
from ._models import Columns, Encoding, Label, Network, Sheet, is_gguf, is_ours, split_columns
from ._output import Force, console, progress_bar, require, unwinding_on_termination

if TYPE_CHECKING:
    from .._diagnostics.prune_trial.samples import DataChoice

_ROWS = 1024


def prune(
    model: Annotated[
        str, typer.Argument(help="A transformers model's name or folder, or a model that `headwise train` saved.")
    ],
    data: Annotated[
        Path, typer.Option(help="Data to rank the heads on. Labels are optional for a transformers model.")
    ],
    keep: Annotated[int, typer.Option(help="How many heads to keep, in the whole model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to write, or the file for a .neural model.")
    ],
    rows: Annotated[
        int | None,
        typer.Option(
            min=2, help="For a transformers model: use at most this many rows of --data.", show_default=str(_ROWS)
        ),
    ] = None,
    network: Network = "",
    seed: Annotated[
        int, typer.Option(min=0, help="The seed for choosing rows, or for a .neural file's random weights.")
    ] = 0,
    columns: Columns = "",
    label: Label = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    force: Force = False,
) -> None:
    """Remove the heads that matter least on your data."""
    if is_gguf(model):
        raise ValueError("the heads of a GGUF model can be seen but not removed; give prune its transformers model")
    if is_ours(model):
        if rows is not None:
            raise ValueError("--rows is for a transformers model; a model of ours is ranked on all its data")
        check_model_path(output, [data, Path(model)])
        ours = Model.load(model, network=network, seed=seed)
        _prune_ours(ours, ours._labelled(data, None, split_columns(columns), label, sheet, encoding), keep, output)
        return
    if network:
        raise ValueError(f"--network is for a .neural file, which {model} is not")
    if not data.is_file():
        raise ValueError(f"--data is {data}, which is no file; expected a table of texts, or of pictures' paths")
    require("transformers", "torch", "transformers")
    from .._diagnostics.prune_trial.samples import DataChoice

    choice = DataChoice(data, split_columns(columns), label, sheet, encoding, rows or _ROWS, seed)
    _prune_pretrained(model, choice, keep, output, force)


def _print_kept(title: str, heads: Sequence[int], total: int) -> None:
    numbers = f": head{'s' * (len(heads) > 1)} {', '.join(map(str, heads))}" if heads else ""
    console().print(f"{title} keeps {len(heads)} of {total} heads{numbers}")


def _note_groups(kept: int, keep: int) -> None:
    if kept != keep:
        log.info("%d heads are kept, not %d, since grouped heads go by group", kept, keep)


def _prune_pretrained(name: str, choice: "DataChoice", keep: int, output: Path, force: bool) -> None:
    from .._diagnostics.prune_trial import curve, folder, samples
    from .._inspect.pretrained import Pretrained
    from .._io.plots import SHARES
    from ..transformers._prune.layout import attention_layers
    from ..transformers._prune.ranking import has_labels, prunable_copy

    folder.check_folder(output, name)
    print(f"Loading {name}.", file=sys.stderr)
    loaded = Pretrained(name, "text", as_saved=True)
    smaller = prunable_copy(loaded.model, keep)
    with unwinding_on_termination(), folder.writing_folder(loaded, output, choice.path, force) as files:
        batches = samples.read_samples(loaded, choice)
        with progress_bar("ranking heads") as advance:
            points = curve.prune_and_measure(loaded.model, smaller, batches, keep, advance)
        files.write_model(smaller)
        curve.plot_points(points, name, files.draft / folder.FIGURE)

    for index, layer in enumerate(attention_layers(smaller)):
        heads = [head for group in layer.kept for head in layer.heads(group)]
        _print_kept(f"Layer {index}", heads, layer.groups * layer.group_size)
    _note_groups(points[-1].heads, keep)
    titles = ("Heads", "Parameters", *points[0].quality, "Speed")
    table = Table(*(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)
    for point in points:
        quality = (format(x, ".2%" if measure in SHARES else ".4f") for measure, x in point.quality.items())
        table.add_row(str(point.heads), f"{point.parameters:,}", *quality, f"{point.speed:.2f}×")
    console().print(table)
    ranked, scored = (sum(len(batch[smaller.main_input_name]) for batch in half) for half in batches)
    method = "the loss" if has_labels(batches.ranked[0]) else "the distance from the model's own outputs"
    print(f"Heads were ranked by {method} on {ranked} row{'s' * (ranked > 1)}.", end=" ")
    print(f"The table is for {scored} other row{'s' * (scored > 1)}.")
    print(f"The model is in {output}, and the curves in {output / folder.FIGURE}.")
    print('To gain the speed, import headwise.transformers and load the folder with attn_implementation="headwise".')


def _prune_ours(model: Model, arrays: dict[str, Any], keep: int, output: Path) -> None:
    from .._diagnostics.bench.timing import median_seconds

    with progress_bar("ranking heads") as advance:
        smaller, kept = model._core.prune(arrays, min(max(keep, -1), 2**62), advance)
    smaller.save(output)

    out, cores = console(), {"Before": model._core, "After": smaller}
    for index, node in attention_nodes(model._core).items():
        size = node["heads"] // node["kv_heads"]
        heads = [group * size + member for group in kept[index] for member in range(size)]
        _print_kept(node["title"], heads, node["heads"])
    counts = {name: sum(node["heads"] for node in attention_nodes(core).values()) for name, core in cores.items()}
    _note_groups(counts["After"], keep)
    seconds = median_seconds({name: partial(core.evaluate, arrays, None) for name, core in cores.items()}, 9, budget=3)
    titles = ("Heads", "Parameters", "Loss", "Accuracy", "Time on the data", "Speed")
    table = Table("", *(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)
    for name, core in cores.items():
        loss, accuracy = core.evaluate(arrays, None)
        sizes = str(counts[name]), f"{core.summary()['parameters']:,}"
        speed = f"{seconds[name] * 1e3:,.1f} ms", f"{seconds['Before'] / seconds[name]:.2f}×"
        table.add_row(name, *sizes, f"{loss:.4f}", "" if accuracy is None else f"{accuracy:.2%}", *speed)
    out.print(table)
    print(f"The smaller model is in {output}. Training it further often wins accuracy back.")
