from pathlib import Path
from typing import Annotated

import typer

from .._io.files import check_unnamed
from .._lessons.worksheet import write_worksheet
from .._models.model import Model
from ._models import Encoding, Network, Sheet, require_ours
from ._output import Force, progress_bar


def worksheet(
    steps: Annotated[
        list[str] | None,
        typer.Argument(
            help="With --exercise, the steps to leave blank: q, k, v, scores, scaled, softmax (or maximum, "
            "exponentials, sum, weights), heads, concatenation, output or all.",
            show_default="scores weights heads",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .xlsx file to write.", show_default="attention.xlsx")
    ] = None,
    tokens: Annotated[int | None, typer.Option(help="How many tokens.", show_default="3")] = None,
    text: Annotated[str | None, typer.Option(help="Words to label the rows with, or for --model to read.")] = None,
    matrix: Annotated[
        Path | None, typer.Option("--input", help="A CSV or xlsx file with a row for each token.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(help="How many numbers each token's vector has.", show_default="4")
    ] = None,
    heads: Annotated[int | None, typer.Option(help="How many heads.", show_default="2")] = None,
    kv_heads: Annotated[
        int | None, typer.Option(help="How many key and value heads, for grouped-query attention.")
    ] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Let no token attend to later tokens.")] = False,
    context_tokens: Annotated[int | None, typer.Option(help="Cross-attention to this many other tokens.")] = None,
    context_text: Annotated[str | None, typer.Option(help="Cross-attention to these words.")] = None,
    context: Annotated[Path | None, typer.Option(help="Cross-attention to the rows of this file.")] = None,
    model: Annotated[Path | None, typer.Option(help="Take the weights from a saved model or .neural file.")] = None,
    layer: Annotated[
        int | None, typer.Option(help="Which attention layer of --model to show.", show_default="0")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A data file for --model to read.")] = None,
    sample: Annotated[int, typer.Option(help="Which sample of --data to use, counting from 0.")] = 0,
    network: Network = "",
    exercise: Annotated[bool, typer.Option("--exercise", help="Leave steps blank, for a student to fill in.")] = False,
    solution: Annotated[bool, typer.Option(help="With --exercise: whether the file holds the answers.")] = True,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the random inputs and weights.")] = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    force: Force = False,
) -> None:
    """Write a spreadsheet that computes multi-head attention, with a live formula for every step."""
    if steps and not exercise:
        raise ValueError(f"{steps[0]!r} is taken as a step to leave blank, which needs --exercise; -o names the file")
    if model is not None:
        require_ours("--model", model, "`headwise inspect` shows the heads of a transformers model.")
    if output is None:
        output = Path("attention.xlsx")
        check_unnamed(output, matrix, context, model, data, force=force)
    with progress_bar("writing cells") as advance:
        write_worksheet(
            output,
            tokens=tokens,
            text=text,
            input=matrix,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            causal=causal,
            context_tokens=context_tokens,
            context_text=context_text,
            context=context,
            model=model and Model.load(model, network=network, seed=seed),
            layer=layer,
            data=data,
            sample=sample,
            exercise=steps or exercise,
            seed=seed,
            sheet=sheet,
            solution=solution,
            encoding=encoding,
            on_progress=advance,
        )
    print(f"Wrote {output}.")
