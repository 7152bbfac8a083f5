from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from .. import _core
from .._io.files import check_writable
from .._io.log import log
from .._models.data import Reader
from .._models.data.sources import Source
from .._models.data.spec import DataSpec
from .._models.data.tagging import TaggingSource
from .._models.data.translation import TranslationSource
from .._models.model import Model, checked_seed
from .._models.predictions import classify, write_predictions, write_texts
from ._models import DATA_FILES, Columns, Encoding, Label, ModelPath, Network, Sheet, describe_metrics, split_columns
from ._output import printable, progress_bar


def _run_on_text(model: Model, text: str, max_tokens: int, temperature: float, seed: int) -> None:
    spec = DataSpec(model._core)
    if spec.is_language_model or spec.task == "encoder_decoder":
        prompt = [text] if spec.is_language_model else []

        def show(piece: str) -> None:
            print(printable((prompt.pop() if prompt else "") + piece), end="", flush=True)

        model.generate(text, max_tokens=max_tokens, temperature=temperature, seed=seed, on_text=show)
        show("\n")
        return
    if spec.task == "each_token" and spec.has_vocabulary:
        source = Reader(model._core, False).open([text])
        if isinstance(source, TaggingSource):
            print(printable(source.tag(lambda *_: None)[0]))
            return
    output = model.predict_text(text)
    classes = classify(output.reshape(-1, output.shape[-1]), spec)
    if classes is None:
        print("\n".join(" ".join(f"{value:.6g}" for value in row) for row in output.reshape(-1, output.shape[-1])))
    elif output.ndim == 1:
        print(f"{printable(classes[0][0])} ({classes[1][0]:.1%})")
    else:
        print(printable(" ".join(classes[0])))


def _run_on_data(
    model: Model, source: Source, output: Path | None, max_tokens: int | None, temperature: float, seed: int
) -> None:
    spec, lines = DataSpec(model._core), []
    wants_array = output is not None and output.suffix.lower() == ".npy"
    if wants_array and isinstance(source, TranslationSource) and not source.has_labels:
        raise ValueError(f"-o is {output}, which cannot hold translations; expected a .csv or .tsv file")
    with progress_bar() as advance:

        def doing(what: str) -> Callable[[int, int], None]:
            return lambda done, total: advance(done, total, what)

        if source.has_labels:
            lines.append(describe_metrics(*model._core.evaluate(source.scored(), doing("scoring"))))
        if isinstance(source, TranslationSource) and not wants_array:
            limit = _core.MAX_GENERATED_TOKENS if max_tokens is None else max_tokens
            texts, matches, targets = source.translate(limit, temperature, checked_seed(seed), doing("translating"))
            if targets:
                lines.append(
                    f"{matches} of {targets} translations match their targets token for token ({matches / targets:.2%})"
                )
            if output is not None:
                write_texts(output, texts, source.table)
        elif output is not None and isinstance(source, TaggingSource) and not wants_array:
            write_texts(output, source.tag(doing("tagging")), source.table)
        elif output is not None:
            write_predictions(output, model._core.predict(source.inputs(), doing("predicting")), spec, source.rows)
    if output is not None:
        lines.append(f"The predictions are in {output}.")
    print("\n".join(lines))


def run(
    model_path: ModelPath,
    data: Annotated[Path | None, typer.Option(help=DATA_FILES)] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="An .npy file for the raw outputs, or a .csv file for each row with its prediction."
        ),
    ] = None,
    text: Annotated[str | None, typer.Option(help="One text to predict for, or to generate from.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=0, max=_core.MAX_GENERATED_TOKENS, help="The most tokens to generate. With --text, 100 by default."
        ),
    ] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 takes the likeliest token, and higher values sample more freely.")
    ] = 0.0,
    network: Network = "",
    seed: Annotated[
        int, typer.Option(min=0, help="The seed for sampling, and for the random weights of a .neural file.")
    ] = 0,
    columns: Columns = "",
    label: Label = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Predict with a trained model, or generate text with it."""
    if (data is None) == (text is None):
        raise ValueError("give either --data or --text")
    if output is not None:
        check_writable(output, data, model_path)
        if text is not None or output.suffix.lower() not in (".npy", ".csv", ".tsv"):
            raise ValueError(f"-o is {output}; expected an .npy, .csv or .tsv file, with --data")
    model = Model.load(model_path, network=network, seed=seed)
    if model._core.describe()["steps"] == 0:
        log.info("the network is untrained, with weights drawn from the seed %s", model._core.describe()["seed"])
    if data is None:
        _run_on_text(model, text or "", 100 if max_tokens is None else max_tokens, temperature, seed)
        return
    source = Reader(model._core, False, None, split_columns(columns), label, sheet, encoding).open(data)
    if output is None and not source.has_labels:
        raise ValueError(f"{data} has no labels to score; name them with --label, or give -o to save the predictions")
    _run_on_data(model, source, output, max_tokens, temperature, seed)
