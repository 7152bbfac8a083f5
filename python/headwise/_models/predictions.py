"""A model's outputs as classes, and as files."""

import csv
import heapq
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.files import atomic_path
from .._io.numbers import is_number
from .._io.tables import Table
from .data.spec import DataSpec


def classify(output: NDArray[Any], spec: DataSpec) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The likeliest class's name and its probability, or None if the output is no choice of one class."""
    is_binary = spec.loss == "binary_crossentropy" and spec.units == 1
    is_multi_label = (
        spec.loss == "binary_crossentropy" and not is_binary and not spec.classes and spec.last_activation != "softmax"
    )
    if spec.loss == "mean_squared_error" or is_multi_label:
        return None
    if spec.gives_logits:
        logits = np.concatenate([np.zeros_like(output), output], axis=-1) if is_binary else output
        output = np.exp(logits - logits.max(axis=-1, keepdims=True))
        output /= output.sum(axis=-1, keepdims=True)
    elif is_binary:
        output = np.concatenate([1 - output, output], axis=-1)
    known = spec.classes or spec.output_tokens
    names = np.array([*known, *map(str, range(len(known), output.shape[-1]))], dtype=object)
    return names[output.argmax(axis=-1)], output.max(axis=-1)


def with_blank_rows(output: NDArray[Any], spec: DataSpec, table: Table | None) -> NDArray[Any]:
    """With NaN for each row that the model could not read, so that every later prediction stays with its row."""
    if table is None or not table.blanks:
        return output
    batch_axis = int(len(spec.output_shape) > 1 and not spec.batch_first)
    return np.insert(output, table.blank_places(), np.nan, axis=batch_axis)


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number(text) else text


def _table(output: NDArray[Any], spec: DataSpec) -> tuple[list[str], Any]:
    if len(spec.output_shape) > 1 and not spec.batch_first:
        output = output.swapaxes(0, 1)
    classes = classify(output, spec)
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


def _beside_their_rows(
    header: list[str], predictions: Iterable[Any], table: Table
) -> tuple[list[str], Iterator[list[Any]]]:
    """A row that the model could not read keeps its place and its cells, with no prediction."""
    names = dict.fromkeys([*header, "row"])
    for number, name in enumerate(table.header or [""] * table.width, 1):
        name = as_text_cell(name) or f"column_{number}"
        while name in names:
            name += f"_{number}"
        names[name] = None
    rows: Iterator[list[Any]] = (
        [*prediction, row.number, *map(as_text_cell, row.cells)]
        for prediction, row in zip(predictions, table.rows, strict=True)
    )
    blanks: Iterator[list[Any]] = (
        [*[""] * len(header), number, *map(as_text_cell, table.skipped.get(number, [""] * table.width))]
        for number in table.blanks
    )
    return list(names), heapq.merge(rows, blanks, key=lambda cells: cells[len(header)])


def _write_table(path: Path, header: list[str], rows: Iterable[Any], names: Iterable[str], table: Table | None) -> None:
    """`names` are all that the predictions may hold besides numbers."""
    if table is not None:
        header, rows = _beside_their_rows(header, rows, table)
    # Excel needs the byte order mark to read anything but ASCII.
    cells = (cell for row in (table.rows if table else ()) for cell in row.cells)
    is_ascii = all(text.isascii() for text in itertools.chain(header, names, cells))
    with (
        atomic_path(path) as draft,
        draft.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig") as stream,
    ):
        writer = csv.writer(stream, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(header)
        writer.writerows(rows)


def write_texts(path: Path, texts: list[str], table: Table) -> None:
    """A translation, or a row's tags, beside each row."""
    _write_table(path, ["prediction"], ([as_text_cell(text)] for text in texts), texts, table)


def write_predictions(path: Path, output: NDArray[Any], spec: DataSpec, table: Table | None) -> None:
    """`table` has the rows that the samples came from."""
    if path.suffix.lower() != ".npy":
        _write_table(path, *_table(output, spec), [*spec.classes, *spec.output_tokens], table)
        return
    with atomic_path(path) as draft, draft.open("wb") as binary:
        np.save(binary, with_blank_rows(output, spec, table))
