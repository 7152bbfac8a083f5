"""What the commands on .neural models share."""

from pathlib import Path
from typing import Annotated

import typer

from .._inspect.records import attention_nodes
from .._io.files import FIGURE_SUFFIXES
from .._models.model import Model

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model that `headwise train` saved, or a .neural file.")
]
AnyModel = Annotated[
    str,
    typer.Argument(
        help="A transformers model's name or folder, a GGUF file, a .neural file, or a model trained from one."
    ),
]
Network = Annotated[
    str, typer.Option(help="The name of the network to use, if the .neural file defines several.", show_default=False)
]
Seed = Annotated[int, typer.Option(min=0, help="The seed for the random weights that a .neural file starts with.")]
Columns = Annotated[
    str,
    typer.Option(
        help="The table's columns to use, such as size,age,price: first the inputs, then the label.", show_default=False
    ),
]
Label = Annotated[str | None, typer.Option(help="The table's column that holds the label.")]
Sheet = Annotated[str | None, typer.Option(help="The sheet to read, if the .xlsx file has tables on several.")]
Encoding = Annotated[
    str | None,
    typer.Option(help="The encoding of text files that are not Unicode, such as cp1252 for Western Excel's CSV."),
]
DATA_FILES = "An .npz, .npy, .csv, .tsv, .xlsx, .jsonl, CoNLL or text file."


def is_ours(model: str | Path) -> bool:
    """Anything else is taken for a transformers model's name or folder."""
    return Path(model).is_file() or Path(model).suffix in (".neural", ".safetensors")


def is_gguf(model: str) -> bool:
    """By its content, since Ollama's files have no suffix."""
    path, is_named_so = Path(model), model.lower().endswith(".gguf")
    if path.is_dir() or not (is_named_so or path.is_file()):
        return False
    with path.open("rb") as file:
        has_magic = file.read(4) == b"GGUF"
    if is_named_so and not has_magic:
        raise ValueError(f"{model} is not a GGUF model")
    return has_magic


def files_of(model: str) -> list[Path]:
    """What a model is read from. In a transformers model's folder, that may be any file but a report on it."""
    path, reports = Path(model), (".html", ".csv", *FIGURE_SUFFIXES)
    return [file for file in path.iterdir() if file.suffix.lower() not in reports] if path.is_dir() else [path]


def require_ours(taker: str, model: Path, advice: str) -> None:
    if not is_ours(model):
        raise ValueError(
            f"{taker} takes a model of ours, as a saved model or a .neural file, and {model} is no such file. {advice}"
        )


def load_with_heads(path: str, network: str, seed: int) -> Model:
    model = Model.load(path, network=network, seed=seed)
    if not attention_nodes(model._core):
        raise ValueError(f"{path} has no attention layers")
    return model


def split_columns(columns: str) -> list[str]:
    return [name for name in columns.split(",") if name.strip()]


def describe_metrics(loss: float | None, accuracy: float | None) -> str:
    text = "loss not finite" if loss is None else f"loss {loss:.4f}" if loss < 1e6 else f"loss {loss:.4e}"
    return text if accuracy is None else f"{text}, accuracy {accuracy:.2%}"
