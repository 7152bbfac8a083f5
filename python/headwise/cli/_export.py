from pathlib import Path
from typing import Annotated

import typer

from .._models.model import Model
from ._models import ModelPath, Network, Seed
from ._output import Force


def export(
    model_path: ModelPath,
    to: Annotated[str, typer.Option(help="The framework to export to: torch, keras or onnx.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .py file, .onnx file or folder to write.")],
    network: Network = "",
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Write a model, with its weights, for PyTorch, Keras or ONNX Runtime."""
    written = Model.load(model_path, network=network, seed=seed).export(output, to=to, force=force)
    print(f"Wrote {', '.join(map(str, written))}.")
