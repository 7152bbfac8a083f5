import os
from pathlib import Path
from typing import Annotated, Any

import typer

from .._io.files import check_unnamed, check_writable
from .._io.log import log
from .._models.checkpoints import changed_epochs, design, is_saved_model
from .._models.model import Model, Step, checked_seed
from ._models import DATA_FILES, Columns, Encoding, Label, Network, Sheet, describe_metrics, split_columns
from ._output import check_figure_path, console, progress_bar


def _starting_model(file: Path, output: Path, network: str, seed: int | None, resume: bool) -> tuple[Model, int | None]:
    """The model, and the epochs that its run should have if the file has changed that."""
    model = Model.load(file, network=network, seed=seed or 0)
    if seed is not None:
        model._core.set_seed(checked_seed(seed))
    if not resume:
        return model, None
    if not output.exists():
        log.info("there is no %s to resume, so training starts afresh", output)
        return model, None
    saved = Model.load(output)
    if design(saved._core) != design(model._core):
        raise ValueError(
            f"{output} holds another network than {file}; resume it with {output} in the place of {file}, "
            "or leave out --resume to start afresh"
        )
    if seed is not None and str(seed) != saved._core.describe()["seed"]:
        raise ValueError(f"--seed is {seed}, but the run in {output} has the seed {saved._core.describe()['seed']}")
    return saved, changed_epochs(model._core, saved._core)


def train(
    file: Annotated[Path, typer.Argument(help="A .neural file, or a saved model to train further.")],
    data: Annotated[Path, typer.Option(help=DATA_FILES)],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The model file to write. It is saved after each epoch.")
    ],
    network: Network = "",
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Train for this many epochs, whatever the file says.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The seed for the first weights, shuffling and dropout. 0 by default.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the interrupted run that is saved in the output file.")
    ] = False,
    validation: Annotated[
        Path | None, typer.Option(help="A file of validation data, to use instead of validation_split.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="How to split text into tokens: words or characters.")] = None,
    columns: Columns = "",
    label: Label = None,
    sheet: Sheet = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="Where to draw the learning curves. By default, the output's name with .curves.png."),
    ] = None,
    encoding: Encoding = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an unfinished run, or a file of yours that has the curves' name.")
    ] = False,
) -> None:
    """Train a network on your data. It needs neither PyTorch nor Keras."""
    check_writable(output, data, validation)
    if output.suffix == ".neural":
        raise ValueError(f"-o is {output}, which names a source file; a model's name usually ends in .safetensors")
    if not is_saved_model(file):
        check_writable(output, file)
    if plot is None:
        plot = output.with_suffix(".curves.png")
        check_unnamed(plot, file, data, validation, force=force)
    check_figure_path(plot, file, data, validation)
    if os.path.realpath(plot) == os.path.realpath(output):
        raise ValueError(f"the model and its curves would both be written to {plot}; choose another name for one")
    model, planned = _starting_model(file, output, network, seed, resume)
    out, epochs_before = console(), len(model.history)
    out.print("{network}: {parameters:,} parameters".format(**model.summary()))
    last = Step(0, 0, 0, 0, 0.0)

    with progress_bar() as advance:

        def on_step(step: Step) -> None:
            nonlocal last
            last = step
            done = (step.epoch - epochs_before - 1) * step.steps + step.step
            advance(
                done,
                (step.epochs - epochs_before) * step.steps,
                f"epoch {step.epoch}/{step.epochs}, {describe_metrics(step.loss, None)}",
            )

        def on_epoch(epoch: dict[str, Any]) -> None:
            line = f"epoch {last.epoch}/{last.epochs}: {describe_metrics(epoch['loss'], epoch['accuracy'])}"
            if epoch["validation_loss"] is not None:
                line += f"; validation {describe_metrics(epoch['validation_loss'], epoch['validation_accuracy'])}"
            print(line, flush=True)

        history = model.train(
            data,
            epochs=epochs or planned,
            validation=validation,
            checkpoint=output,
            resume=resume and output.exists(),
            tokens=tokens,
            columns=split_columns(columns),
            label=label,
            sheet=sheet,
            encoding=encoding,
            force=force,
            on_step=on_step,
            on_epoch=on_epoch,
        )
    if len(history) == epochs_before:
        out.print(f"The run had finished already, after epoch {len(history)}.")
    elif last.epoch < last.epochs:
        out.print("Stopped early: the loss no longer improves.")
    if (best := model._core.describe()["restored_epoch"]) is not None:
        out.print(f"The model has the weights of epoch {best}, which had the lowest loss.")

    from .._io.plots import plot_history

    plot_history(history, model.summary()["network"], plot)
    out.print(f"The model is in {output}, and its curves in {plot}.", soft_wrap=True)
