import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from .. import _core
from .._models.model import Model
from ._models import Network
from ._output import AsJson, console, print_json


def _shape(sizes: list[Any]) -> str:
    return f"({', '.join(map(str, sizes))}{',' if len(sizes) == 1 else ''})"


def _print_tables(report: dict[str, Any]) -> None:
    out = console()
    layers = Table("Layer", "Type", "Reads", "Output", Column("Parameters", justify="right"), box=box.SIMPLE_HEAD)
    for layer in report["layers"]:
        layers.add_row(
            layer["name"],
            layer["type"],
            ", ".join(layer["inputs"]),
            _shape(layer["output_shape"]),
            f"{layer['parameters']:,}",
        )
    out.print("{network}: {parameters:,} parameters; {loss}; {optimizer} at {learning_rate:g}".format(**report))
    out.print(layers)
    arrays = Table("Data", "Shape", "Holds", box=box.SIMPLE_HEAD)
    for array in report["data"]:
        is_sequence = len(array["shape"]) > (1 if array["ids"] is None else 0)
        sizes = list(array["shape"])
        sizes.insert(0 if report["batch_first"] or not is_sequence else 1, "samples")
        arrays.add_row(
            array["name"],
            _shape(sizes),
            "numbers" if array["ids"] is None else f"integers from 0 to {array['ids'] - 1}",
        )
    out.print(arrays)


def summary(
    file: Annotated[Path, typer.Argument(help="A .neural file, which describes a network, or a saved model.")],
    network: Network = "",
    as_json: AsJson = False,
) -> None:
    """Check a .neural file, and print the network's layers, shapes and parameters, and the data that it needs."""
    with file.open("rb") as stream:
        text = stream.read(_core.MAX_NETWORK_BYTES + 1)
    if _core.looks_like_safetensors(text):
        report = Model.load(file, network=network).summary()
    else:
        report = _core.summarize_network(os.fsencode(file), text, network)
    for message in report["messages"]:
        print(message, file=sys.stderr)
    if as_json:
        print_json(report)
    else:
        _print_tables(report)
