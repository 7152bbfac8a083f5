"""A model's outputs as classes, and as files."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._data.needs import Needs
from ._data.numbers import is_number
from ._files import atomic_path


def classify(output: NDArray[Any], needs: Needs) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The likeliest class's name and its probability, or None if the output is no choice of one class."""
    is_binary = needs.loss == "binary_crossentropy" and needs.units == 1
    is_multi_label = (
        needs.loss == "binary_crossentropy"
        and not is_binary
        and not needs.classes
        and needs.last_activation != "softmax"
    )
    if needs.loss == "mean_squared_error" or is_multi_label:
        return None
    if needs.gives_logits:
        logits = np.concatenate([np.zeros_like(output), output], axis=-1) if is_binary else output
        output = np.exp(logits - logits.max(axis=-1, keepdims=True))
        output /= output.sum(axis=-1, keepdims=True)
    elif is_binary:
        output = np.concatenate([1 - output, output], axis=-1)
    known = needs.classes or needs.output_tokens
    names = np.array([*known, *map(str, range(len(known), output.shape[-1]))], dtype=object)
    return names[output.argmax(axis=-1)], output.max(axis=-1)


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number(text) else text


def _table(output: NDArray[Any], needs: Needs) -> tuple[list[str], Any]:
    if len(needs.output_shape) > 1 and not needs.batch_first:
        output = output.swapaxes(0, 1)
    classes = classify(output, needs)
    if classes is None:
        rows = output.reshape(len(output), np.prod(output.shape[1:]))
        return [f"output_{index}" for index in range(rows.shape[1])], rows
    names, probabilities = classes
    if names.ndim == 1:
        return ["prediction", "probability"], (
            [as_text_cell(name), f"{p:.6g}"] for name, p in zip(names, probabilities, strict=True)
        )
    count = np.prod(names.shape[1:])
    return [f"position_{index}" for index in range(count)], (map(as_text_cell, row.flat) for row in names)


def write_predictions(path: Path, output: NDArray[Any], needs: Needs) -> None:
    with atomic_path(path) as temporary:
        if path.suffix.lower() == ".npy":
            with temporary.open("wb") as binary:
                np.save(binary, output)
            return
        header, rows = _table(output, needs)
        # Excel needs the byte order mark to read anything but ASCII.
        is_ascii = all(name.isascii() for name in (*needs.classes, *needs.output_tokens))
        with temporary.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig") as stream:
            writer = csv.writer(stream, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            writer.writerow(header)
            writer.writerows(rows)
