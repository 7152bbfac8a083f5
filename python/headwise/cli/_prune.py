import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from .._inspect.records import attention_nodes
from .._io.files import check_writable
from .._models.model import Model
from ._models import Columns, Encoding, Label, ModelPath, Network, Seed, Sheet, require_ours, split_columns
from ._output import console, progress_bar

_log = logging.getLogger("headwise")


def prune(
    model_path: ModelPath,
    data: Annotated[Path, typer.Option(help="Data with labels, to rank the heads on.")],
    keep: Annotated[int, typer.Option(help="How many heads to keep, in the whole model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The smaller model's file.")],
    network: Network = "",
    seed: Seed = 0,
    columns: Columns = "",
    label: Label = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Remove the heads that the loss is least sensitive to."""
    from .._diagnostics.bench.timing import median_seconds

    require_ours("prune", model_path, "`headwise patch` ranks the heads of a transformers model.")
    check_writable(output, data, model_path)
    model = Model.load(model_path, network=network, seed=seed)
    arrays = model._reader(False, None, split_columns(columns), label, sheet, encoding).open(data).scored()
    with progress_bar() as advance:
        smaller, kept = model._core.prune(
            arrays, min(max(keep, -1), 2**62), lambda done, total: advance(done, total, "ranking heads")
        )
    smaller.save(output)

    out, cores = console(), {"Before": model._core, "After": smaller}
    for index, node in attention_nodes(model._core).items():
        size = node["heads"] // node["kv_heads"]
        heads = [str(group * size + member) for group in kept[index] for member in range(size)]
        numbers = f": head{'s' * (len(heads) > 1)} {', '.join(heads)}" if heads else ""
        out.print(f"{node['title']} keeps {len(heads)} of {node['heads']} heads{numbers}")
    counts = {name: sum(node["heads"] for node in attention_nodes(core).values()) for name, core in cores.items()}
    if counts["After"] != keep:
        _log.info("%d heads are kept, not %d, since grouped heads go by group", counts["After"], keep)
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
