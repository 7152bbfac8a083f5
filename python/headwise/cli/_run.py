import logging
from pathlib import Path
from typing import Annotated

import typer

from .._io.files import check_writable
from .._models.model import Model
from ._models import DATA_FILES, Columns, Encoding, Label, ModelPath, Network, Sheet, describe_metrics, split_columns
from ._output import printable, progress_bar

_log = logging.getLogger("headwise")


def _run_on_text(model: Model, text: str, max_tokens: int, temperature: float, seed: int) -> None:
    from .._models.data.spec import DataSpec
    from .._models.predictions import classify

    spec = DataSpec(model._core)
    if spec.is_language_model or spec.task == "encoder_decoder":
        prompt = [text] if spec.is_language_model else []

        def show(piece: str) -> None:
            print(printable((prompt.pop() if prompt else "") + piece), end="", flush=True)

        model.generate(text, max_tokens=max_tokens, temperature=temperature, seed=seed, on_text=show)
        show("\n")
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
    model: Model,
    data: Path,
    output: Path | None,
    columns: list[str],
    label: str | None,
    sheet: str | None,
    encoding: str | None,
) -> None:
    from .._models.data.spec import DataSpec
    from .._models.predictions import write_predictions

    source = model._reader(False, None, columns, label, sheet, encoding).open(data)
    if output is None and not source.has_labels:
        raise ValueError(f"{data} has no labels to score; name them with --label, or give -o to save the predictions")
    metrics = None
    with progress_bar() as advance:
        if source.has_labels:
            metrics = model._core.evaluate(source.scored(), lambda done, total: advance(done, total, "scoring"))
        if output is not None:
            predictions = model._core.predict(source.inputs(), lambda done, total: advance(done, total, "predicting"))
            write_predictions(output, predictions, DataSpec(model._core), source.rows)
    if metrics is not None:
        print(describe_metrics(*metrics))
    if output is not None:
        print(f"The predictions are in {output}.")


def run(
    model_path: ModelPath,
    data: Annotated[Path | None, typer.Option(help=DATA_FILES)] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npy of outputs, or a .csv of predictions beside their rows."),
    ] = None,
    text: Annotated[str | None, typer.Option(help="One text to predict for, or to generate from.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to generate, up to 1,000,000.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token, and more is bolder.")] = 0.0,
    network: Network = "",
    seed: Annotated[int, typer.Option(min=0, help="Draws the weights of a .neural file, and generated tokens.")] = 0,
    columns: Columns = "",
    label: Label = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Run a model on data or on a text."""
    if (data is None) == (text is None):
        raise ValueError("give either --data or --text")
    if output is not None:
        check_writable(output, data, model_path)
        if text is not None or output.suffix.lower() not in (".npy", ".csv", ".tsv"):
            raise ValueError(f"-o is {output}; expected an .npy, .csv or .tsv file, with --data")
    model = Model.load(model_path, network=network, seed=seed)
    if model._state()["steps"] == 0:
        _log.info("the network is untrained, with weights drawn from the seed %s", model._state()["seed"])
    if data is None:
        _run_on_text(model, text or "", max_tokens, temperature, seed)
    else:
        _run_on_data(model, data, output, split_columns(columns), label, sheet, encoding)
