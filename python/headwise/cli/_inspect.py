import math
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize

from .._inspect.capture import Capture, capture
from .._inspect.records import attention_nodes
from .._io.files import check_writable
from .._models.model import Model, checked_text
from ._models import Columns, Network, Seed, Sheet, split_columns
from ._output import print_json, require


def _parse_heads(texts: list[str]) -> list[tuple[int, int]]:
    pairs = []
    for text in texts:
        if not re.fullmatch(r"\s*(\d{1,9}[.:]\d{1,9}[,\s]*)+", text):
            raise ValueError(f"--heads is {text!r}; expected LAYER.HEAD pairs, such as 4.11,5.0")
        pairs += [(int(layer), int(head)) for layer, head in re.findall(r"(\d+)[.:](\d+)", text)]
    return pairs


def _run_ours(model: Model, text: str | None, data: Path | None, columns: list[str], sheet: str | None) -> Capture:
    with capture(model) as captured:
        # Choosing what to run is all that recording needs: the page then runs just its one sample.
        reader = model._reader(False, columns=columns, sheet=sheet)
        model._core_for(reader.open(data).inputs() if text is None else checked_text(text))
    return captured


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_json(name: str, captured: Capture, labels: dict[str, Any], sample: int) -> dict[str, Any]:
    heads = [
        {key: _finite(value) for key, value in head.items()}
        | {"received": [_finite(round(x, 5)) for x in head["received"].tolist()]}
        for head in captured.stats(sample=sample)
    ]
    tokens = labels.get("tokens") or captured._layers(sample)[0].key_tokens
    return {"model": name, "tokens": tokens, "target_tokens": labels.get("target_tokens"), "heads": heads}


def inspect(
    model: Annotated[str, typer.Argument(help="A transformers model's name or folder, or a model of ours.")],
    text: Annotated[str | None, typer.Option(help="The text to run it on.")] = None,
    text_file: Annotated[Path | None, typer.Option(help="A file that holds the text.")] = None,
    data: Annotated[Path | None, typer.Option(help="For a model of ours: a data file.")] = None,
    image: Annotated[Path | None, typer.Option(help="For a vision model: a picture.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. report.html, unless --json is given.")
    ] = None,
    heads: Annotated[
        list[str] | None, typer.Option(help="Heads to embed in full past 256 tokens, such as 4.11,5.0.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="A transformers decoder's text, in place of what it generates.")
    ] = None,
    sample: Annotated[int, typer.Option(min=0, help="Which sample of --data.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print each head's statistics.")] = False,
    network: Network = "",
    seed: Seed = 0,
    columns: Columns = "",
    sheet: Sheet = None,
) -> None:
    """Write one offline page that shows every attention head of a model."""
    from .._io.text import read_text

    if sum(source is not None for source in (text, text_file, data, image)) != 1:
        raise ValueError("give one of --text, --text-file, --data and --image")
    output = output or (None if as_json else Path("report.html"))
    if output is not None:
        check_writable(output, Path(model), text_file, data, image)
    chosen = _parse_heads(heads or [])
    text = text if text_file is None else read_text(text_file)
    labels: dict[str, Any] = {}
    if Path(model).is_file() or Path(model).suffix in (".neural", ".safetensors"):
        if image is not None or target is not None:
            raise ValueError("--image and --target are for transformers models; give a model of ours --text or --data")
        ours = Model.load(model, network=network, seed=seed)
        if not attention_nodes(ours._core):
            raise ValueError(f"{model} has no attention layers")
        captured = _run_ours(ours, text, data, split_columns(columns), sheet)
    elif data is not None:
        raise ValueError(f"--data is for a model of ours, and there is no file {model}")
    else:
        require("transformers", "torch", "transformers")
        print(f"Running {model}.", file=sys.stderr)
        from .._inspect.pretrained import run_pretrained

        captured, labels = run_pretrained(model, text, target, image)
    if output is not None:
        captured.report(output, heads=chosen, sample=sample, **labels)
        size = filesize.decimal(output.stat().st_size)
        print(f"Wrote {output} ({size}).", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(_as_json(model, captured, labels, sample))
