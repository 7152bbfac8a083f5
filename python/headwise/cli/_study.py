import re
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from ._output import Force, console, progress_bar


def _numbers(option: str, texts: list[str] | None, default: list[int]) -> list[int]:
    text = ",".join(texts or map(str, default))
    if not re.fullmatch(r"\s*(\d{1,9}\b[,\s]*)+", text):
        raise ValueError(f"{option} is {text!r}; expected numbers such as {','.join(map(str, default))}")
    return list(map(int, re.findall(r"\d+", text)))


def study(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The folder to write the report, its figures and the baseline model to.")
    ],
    heads: Annotated[
        list[str] | None, typer.Option(metavar="<str>", help="The numbers of heads to compare.", show_default="1,2,4,8")
    ] = None,
    lengths: Annotated[
        list[str] | None,
        typer.Option(metavar="<str>", help="The sequence lengths to compare.", show_default="10,20,40"),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, max=1000, help="How many epochs each model trains for.")] = 10,
    seeds: Annotated[
        int, typer.Option(min=1, max=100, help="How many times to train each model, with different seeds.")
    ] = 3,
    force: Force = False,
) -> None:
    """Train tiny models to copy a shifted sequence, and report how heads, positions, length and pruning matter."""
    from .._lessons.study import commands, run_study

    grid = _numbers("--heads", heads, [1, 2, 4, 8]), _numbers("--lengths", lengths, [10, 20, 40])
    with progress_bar() as advance:
        findings = run_study(out, *grid, epochs, seeds, advance, force)
    table = Table("Claim", "Verdict", box=box.SIMPLE_HEAD)
    for finding in findings:
        table.add_row(finding.claim, finding.verdict)
    console().print(table)
    print(f"The report is {out / 'report.html'}. Next, try:", *commands(out), sep="\n  ")
