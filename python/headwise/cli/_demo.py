from typing import Annotated

import typer

from ._compare import print_comparisons
from ._output import announce, console, require

_MOST_DIFFERENCE = 1e-4


def demo(
    prompt: Annotated[
        str, typer.Option(help="The text that GPT-2 continues.")
    ] = "The best way to learn mathematics is",
    tokens: Annotated[int, typer.Option(min=1, max=512, help="How many tokens GPT-2 generates.")] = 24,
    rounds: Annotated[int, typer.Option(min=1, help="How many times to time each job. The median is shown.")] = 7,
    length: Annotated[int, typer.Option(min=1024, max=8192, help="How many tokens SmolLM2 reads.")] = 8192,
) -> None:
    """Run GPT-2, MiniLM and SmolLM2 with and without Headwise, and compare their results and speed."""
    require("transformers", "torch", "transformers")
    out = console()
    out.print("Loading GPT-2, all-MiniLM-L6-v2 and SmolLM2-135M. The first run downloads about 910 MB.")
    from .._diagnostics.demo import run_demo

    print_comparisons(comparisons := run_demo(prompt, tokens, rounds, length, out.print, announce))
    if not all(found.difference <= _MOST_DIFFERENCE and found.ours.is_served for found in comparisons):
        raise RuntimeError("Headwise does not agree with the stock attention; please report this with `headwise check`")
    out.print(
        "The outputs agree. The longer the text, the more of a model's time is attention, and the larger the gain."
    )
    out.print("For a model of your own, run: headwise compare MODEL")
