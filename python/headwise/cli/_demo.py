from typing import Annotated

import typer
from rich import box
from rich.table import Table

from ._output import console, require

_MOST_DIFFERENCE = 1e-4


def demo(
    prompt: Annotated[
        str, typer.Option(help="The text that GPT-2 continues.")
    ] = "The best way to learn mathematics is",
    tokens: Annotated[int, typer.Option(min=1, max=512, help="How many tokens to generate.")] = 24,
    rounds: Annotated[int, typer.Option(min=1, help="Timings to take the median of.")] = 7,
    length: Annotated[int, typer.Option(min=1024, max=8192, help="The tokens of the long text.")] = 8192,
) -> None:
    """Run GPT-2, MiniLM and SmolLM2 through Headwise and through the stock attention, and compare results and speed."""
    require("transformers", "torch", "transformers")
    out = console()
    out.print("Loading GPT-2, all-MiniLM-L6-v2 and SmolLM2-135M. The first run downloads about 910 MB.")
    from .._diagnostics.demo import run_demo

    comparisons = run_demo(prompt, tokens, rounds, length, out.print)
    table = Table(
        "Whole model", "Headwise", "Stock (sdpa)", "Speed-up", "Difference", "Kernel calls", box=box.SIMPLE_HEAD
    )
    for row in comparisons:
        times = (f"{seconds * 1e3:,.0f} ms" for seconds in (row.headwise_seconds, row.stock_seconds))
        table.add_row(
            row.task,
            *times,
            f"{row.stock_seconds / row.headwise_seconds:.2f}×",
            f"{row.difference:.0e}",
            str(row.kernel_calls),
        )
    out.print(table)
    if not all(row.difference <= _MOST_DIFFERENCE and row.kernel_calls for row in comparisons):
        raise RuntimeError("Headwise does not agree with the stock attention; please report this with `headwise check`")
    out.print(
        "The outputs agree. The longer the text, the more of a model's time is attention, and the larger the gain."
    )
