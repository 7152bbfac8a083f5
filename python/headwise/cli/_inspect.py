import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize

from .._inspect.capture import Capture, capture
from .._inspect.table import for_json
from .._io.files import check_unnamed, check_writable
from .._io.text import read_text
from .._models.data import Reader
from .._models.model import Model, checked_text
from ._models import (
    AnyModel,
    Columns,
    Encoding,
    Network,
    Seed,
    Sheet,
    files_of,
    is_gguf,
    is_ours,
    load_with_heads,
    split_columns,
)
from ._output import Force, print_json, progress_bar, require


def _parse_heads(texts: list[str]) -> list[tuple[int, int]]:
    pairs = []
    for text in texts:
        if not re.fullmatch(r"\s*(\d{1,9}[.:]\d{1,9}[,\s]*)+", text):
            raise ValueError(f"--heads is {text!r}; expected LAYER.HEAD pairs, such as 4.11,5.0")
        pairs += [(int(layer), int(head)) for layer, head in re.findall(r"(\d+)[.:](\d+)", text)]
    return pairs


def capture_ours(model: Model, given: str | dict[str, Any]) -> Capture:
    with capture(model) as captured:
        # Choosing what to run is all that recording needs: each sample then runs only if it is looked at.
        model._core_for(given)
    return captured


def _as_json(name: str, captured: Capture, labels: dict[str, Any], sample: int) -> dict[str, Any]:
    tokens = labels.get("tokens") or captured._layers(sample, [0])[0].key_tokens
    heads = for_json(captured.stats(sample=sample, audio=labels.get("audio")))
    texts = {"tokens": tokens} | {key: labels.get(key) for key in ("target_tokens", "second_text_start")}
    return {"model": name, **texts, "heads": heads}


def _rollout(captured: Capture, position: int | None, sample: int) -> Any:
    """The report's, if one was written, since it takes a pass over every layer."""
    if captured._reported_rollout is not None:
        return captured._reported_rollout.shares
    with progress_bar("rolling out") as advance:
        return captured.rollout(position, sample=sample, on_progress=advance)


def inspect(
    model: AnyModel,
    text: Annotated[
        list[str] | None,
        typer.Option(
            metavar="<str>",
            help="The text to run the model on. Give it twice for a pair, such as a query and a passage.",
        ),
    ] = None,
    text_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="<path>", help="Read a text from this file. In a pair, it comes after a --text."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="For a .neural model: a data file to take the input from.")] = None,
    image: Annotated[Path | None, typer.Option(help="For a vision model: a picture.")] = None,
    audio: Annotated[Path | None, typer.Option(help="For a speech model: a WAV, FLAC, Ogg or MP3 file.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write: an .html page, a .png, .svg or .pdf figure, or a .csv of the statistics.",
            show_default="report.html, unless --json is given",
        ),
    ] = None,
    heads: Annotated[
        list[str] | None,
        typer.Option(
            metavar="<str>",
            help="Heads as LAYER.HEAD, such as 4.11,5.0. A figure draws these, and a page of "
            "over 256 tokens keeps their whole maps.",
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="For an encoder-decoder: the decoder's text. By default the model generates it.")
    ] = None,
    rollout: Annotated[
        bool,
        typer.Option(
            "--rollout", help="In the figure or the JSON, give the rollout: attention followed through all layers."
        ),
    ] = False,
    position: Annotated[
        int | None,
        typer.Option(
            help="The position of the token whose rollout is shown.",
            show_default="a decoder's last, an encoder's first",
        ),
    ] = None,
    sample: Annotated[int, typer.Option(min=0, help="Which sample of --data to use, counting from 0.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print each head's statistics as JSON.")] = False,
    network: Network = "",
    seed: Seed = 0,
    columns: Columns = "",
    sheet: Sheet = None,
    encoding: Encoding = None,
    force: Force = False,
) -> None:
    """Write an HTML page that shows what each attention head of a model attends to."""
    texts, files = list(text or ()), text_file or []
    if sum(source is not None for source in (texts or files or None, data, image, audio)) != 1:
        raise ValueError("give one of --text, --text-file, --data, --image and --audio")
    if (count := len(texts) + len(files)) > (1 if is_ours(model) else 2):
        raise ValueError(f"{count} texts are given, and {model} takes one{'' if is_ours(model) else ', or a pair'}")
    inputs = (*files_of(model), *files, data, image, audio)
    if output is not None:
        check_writable(output, *inputs)
    elif not as_json:
        output = Path("report.html")
        check_unnamed(output, *inputs, force=force)
    chosen = _parse_heads(heads or [])
    texts += [read_text(file, encoding) for file in files]
    labels: dict[str, Any] = {}
    if is_gguf(model):
        if len(texts) != 1 or target is not None:
            raise ValueError(f"{model} is a GGUF model; give it one --text or --text-file, and no --target")
        require("llama", "llama_cpp")
        from .._inspect.gguf import run_gguf

        with progress_bar("running") as advance:
            captured = run_gguf(Path(model), texts[0], advance)
    elif is_ours(model):
        if image is not None or target is not None or audio is not None:
            raise ValueError(
                "--image, --audio and --target are for transformers models; give a model of ours --text or --data"
            )
        ours = load_with_heads(model, network, seed)
        reader = Reader(ours._core, False, columns=split_columns(columns), sheet=sheet, encoding=encoding)
        captured = capture_ours(ours, checked_text(texts[0]) if texts else reader.open(data).inputs())
    elif data is not None:
        raise ValueError(f"--data is for a model of ours, and there is no file {model}")
    else:
        require("transformers", "torch", "transformers")
        if audio is not None:
            require("audio", "soundfile", "soxr")
        print(f"Running {model}.", file=sys.stderr)
        from .._inspect.pretrained import run_pretrained

        captured, labels = run_pretrained(model, texts, target, image, audio)
    if output is not None:
        if output.suffix.lower() == ".csv":
            captured.stats(sample=sample, audio=labels.get("audio")).to_csv(output)
        else:
            captured.report(output, heads=chosen, sample=sample, position=position, rollout=rollout, **labels)
        size = filesize.decimal(output.stat().st_size)
        print(f"Wrote {output} ({size}).", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        result = _as_json(model, captured, labels, sample)
        if rollout or position is not None:
            result["rollout"] = for_json(_rollout(captured, position, sample).tolist())
        print_json(result)
