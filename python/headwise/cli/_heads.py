"""The commands that say what heads are for: `heads` and `patch`."""

import sys
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table
from rich.text import Text

from .._inspect.roles import SCORES, copy_length, repeated_tokens, role_scores
from .._inspect.table import HeadTable, for_json
from .._io.files import FIGURE_SUFFIXES, check_writable
from ._inspect import capture_ours
from ._models import AnyModel, Network, files_of, is_gguf, is_ours, load_with_heads
from ._output import console, print_json, progress_bar, require

_TOP_HEADS = 8
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="The .png, .svg or .pdf figure, or .csv file, to write.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with an entry for each head.")]


class Method(str, Enum):
    exact = "exact"
    attribution = "attribution"


def _check_output(output: Path | None, model: str) -> None:
    if output is not None:
        check_writable(output, *files_of(model))
        if output.suffix.lower() not in (*FIGURE_SUFFIXES, ".csv"):
            raise ValueError(f"--output is {output}; expected a .png, .svg, .pdf or .csv file")


def _write(output: Path | None, table: HeadTable, columns: Sequence[str], label: str, is_signed: bool) -> None:
    if output is None:
        return
    if output.suffix.lower() == ".csv":
        table.to_csv(output)
    else:
        from .._inspect import figures
        from .._io.plots import save_figure

        save_figure(figures.of_heads(table, columns, label, is_signed), output, figures.DOTS_PER_INCH)
    print(f"Wrote {output}.", file=sys.stderr)


def _print_top_heads(title: str, table: HeadTable, column: str, sign: int = 1, decimals: int = 2) -> None:
    """A line for each part of an encoder-decoder."""
    groups = table._layers_by_part()
    for part, numbers in groups.items():
        rows = [row for row in table if row["layer"] in numbers and sign * row[column] > 0]
        rows = sorted(rows, key=lambda row: -sign * row[column])[:_TOP_HEADS]
        leaders = "  ".join(f"{row['layer']}.{row['head']} ({row[column]:.{decimals}f})" for row in rows)
        print(f"{title:<10}" + f" {part:<15}" * (len(groups) > 1), leaders or "none")


def _print_grid(legend: str, table: HeadTable, cells: list[list[Text]]) -> None:
    grid = Table("", "layer", *map(str, range(len(cells[0]))), box=None, padding=(0, 0, 0, 1))
    for column in grid.columns:
        column.justify = "right"
    for part, numbers in table._layers_by_part().items():
        for number in numbers:
            grid.add_row(part * (number == numbers[0]), str(number), *cells[number])
    print(f"\n{legend}")
    console().print(grid)


def _role(scores: Any) -> Text:
    """Nearly every head rests on the first token, so that shows only where nothing else does."""
    if np.isnan(scores).any():
        return Text("")
    best = int(scores[:-1].argmax()) if scores[:-1].max() >= 0.2 else len(scores) - 1
    if scores[best] < 0.2:
        return Text("·", "dim")
    style = ("bold blue", "bold green", "bold magenta", "dim")[best]
    return Text(f"{SCORES[best][0].upper() if best < 3 else 'f'}{min(int(scores[best] * 10), 9)}", style)


def _score_ours(path: str, network: str, length: int | None, samples: int, seed: int) -> HeadTable:
    """As `score_pretrained`, for a `.neural` model."""
    from .._models.data.spec import DataSpec

    model = load_with_heads(path, network, seed)
    inputs = DataSpec(model._core).inputs
    if any(spec.ids is None or len(spec.shape) != 1 for spec in inputs):
        raise ValueError(f"heads takes a model that reads a sequence of tokens, and {path} does not")
    length = copy_length(length, min((spec.shape[0] for spec in inputs if spec.shape[0]), default=None), path)
    words = min(spec.ids or 0 for spec in inputs)
    ids = repeated_tokens(range(min(1, words - 1), words), length, samples, seed)  # 0 may be padding.
    arrays = {spec.name: np.pad(ids, [(0, 0), (0, (spec.shape[0] or 2 * length) - 2 * length)]) for spec in inputs}
    return role_scores(capture_ours(model, arrays), samples, 0, length)


def heads(
    model: AnyModel,
    length: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=65536,
            help="The length of a random sequence. The model reads it twice in a row.",
            show_default="50",
        ),
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=256, help="How many random sequences to try.")] = 4,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the random sequences.")] = 0,
    output: Output = None,
    as_json: AsJson = False,
    network: Network = "",
) -> None:
    """Find previous-token, duplicate-token, induction and first-token heads."""
    _check_output(output, model)
    if is_gguf(model):
        require("llama", "llama_cpp")
        from .._inspect.gguf import score_gguf

        with progress_bar("running") as advance:
            table = score_gguf(Path(model), length, samples, seed, advance)
    elif is_ours(model):
        table = _score_ours(model, network, length, samples, seed)
    else:
        require("transformers", "torch", "transformers")
        print(f"Running {model}.", file=sys.stderr)
        from .._inspect.pretrained import score_pretrained

        table = score_pretrained(model, length, samples, seed)
    _write(output, table, SCORES, "mean weight", is_signed=False)
    if as_json:
        print_json(for_json(table))
        return
    for score in SCORES:
        _print_top_heads(score, table, score)
    legend = (
        "Each head's role: P is previous, D duplicate, I induction, and f first where it has no other.\n"
        "The digit is the score in tenths, so P7 is 0.7 or more. A dot means that all are under 0.2."
    )
    _print_grid(legend, table, [list(map(_role, row)) for row in np.stack([table.grid(score) for score in SCORES], -1)])


def patch(
    model: Annotated[str, typer.Argument(help="A transformers language model's name or folder.")],
    clean: Annotated[str, typer.Option(help="A text whose next token should be --answer.")],
    corrupt: Annotated[str, typer.Option(help="A text with as many tokens, whose next token should not be --answer.")],
    answer: Annotated[str, typer.Option(help="The right next token of --clean.")],
    against: Annotated[str, typer.Option(help="A wrong next token, to compare --answer with.")],
    method: Annotated[
        Method, typer.Option(help="exact runs the model once for each head. attribution estimates from gradients.")
    ] = Method.exact,
    position: Annotated[
        list[int] | None,
        typer.Option(
            metavar="<int>",
            help="Patch only this position, where -1 is the last. It may be repeated.",
            show_default="all",
        ),
    ] = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Find the heads that produce an answer, by activation patching.

    The model reads --corrupt while one head gives its output for --clean. A head scores high if that restores --answer.
    """
    _check_output(output, model)
    if is_gguf(model):
        raise ValueError("the heads of a GGUF model can be seen but not changed; give patch its transformers model")
    if is_ours(model):
        raise ValueError("patch takes a transformers language model; for a model of ours, use headwise.patch in Python")
    require("transformers", "torch", "transformers")
    print(f"Running {model}.", file=sys.stderr)
    from .._inspect.pretrained import patch_pretrained

    with progress_bar("patching heads") as advance:
        texts, answers = (clean, corrupt), (answer, against)
        effects = patch_pretrained(model, texts, answers, advance, method=method.value, positions=position or None)
    _write(output, effects, ["effect"], "change in logit difference", is_signed=True)
    summary = (
        f"The logit difference is {effects.clean:.2f} on the clean text, and {effects.corrupt:.2f} on the corrupt one."
    )
    print(summary, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(for_json(effects))
        return
    grid = effects.grid("effect")
    least = np.nan_to_num(np.abs(grid)).max() / 20
    # Enough that no effect in the grid is shown as zero.
    decimals = max(2, int(np.ceil(-np.log10(2 * least)))) if least else 2
    _print_top_heads("for", effects, "effect", 1, decimals)
    _print_top_heads("against", effects, "effect", -1, decimals)
    cells = [
        [Text(f"{x:.{decimals}f}", "blue" if x > 0 else "red") if abs(x) > least else Text("·", "dim") for x in row]
        for row in grid
    ]
    _print_grid("By head: the effects that are over a twentieth of the largest.", effects, cells)
