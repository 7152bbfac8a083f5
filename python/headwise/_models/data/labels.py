"""A column with one label for each row."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._io.numbers import Numbers, is_number
from ..._io.tables import Table, quoted
from .spec import DataSpec
from .words import split_tags


def _key(label: str) -> str:
    """Spreadsheets change the case of TRUE, and write 1 as 1.0 or 1,0."""
    whole, _, fraction = label.replace(",", ".").partition(".")
    return whole if is_number(label) and fraction in ("0", "00") else " ".join(label.casefold().split())


def _learn_classes(table: Table, cells: list[str], count: int) -> list[str]:
    spellings: dict[str, str] = {}
    for label, _ in Counter(cells).most_common():
        spellings.setdefault(_key(label), label)
    if len(spellings) > count:
        rarest = list(spellings.values())[-1]
        raise table.error(
            table.rows[cells.index(rarest)],
            f"{quoted(rarest)} is the rarest of {len(spellings)} labels, and the network has room for {count}; "
            f"correct the label, or end the network with Output({len(spellings)})",
        )
    numeric = all(key.lstrip("-").isdecimal() for key in spellings)
    return [spellings[key] for key in sorted(spellings, key=int if numeric else str)]


def are_labels(cells: set[str], spec: DataSpec) -> bool:
    """Whether the model could be scored on them."""
    if spec.loss == "mean_squared_error":
        return all(map(is_number, cells))
    if spec.task == "each_token":
        cells = {tag for cell in cells for tag in split_tags(cell)}
    return set(map(_key, cells)) <= set(map(_key, spec.classes or map(str, range(max(spec.units, 2)))))


def read_labels(
    table: Table, cells: list[str], numbers: Numbers, spec: DataSpec, may_learn: bool
) -> tuple[NDArray[Any], list[str]]:
    """The labels as the loss wants them, and the classes' names if they have any."""
    if len(spec.output_shape) > 1:
        raise ValueError(
            f"{table.path} has one label for each sequence, but {spec.network} predicts at each position: "
            "put GlobalAveragePooling1D() before the Output"
        )
    for row, cell in zip(table.rows, cells, strict=True):
        if not cell:
            raise table.error(row, "the label is missing")
    if spec.loss == "mean_squared_error":
        if may_learn and len(set(cells)) > 1 and not any(map(str.isdigit, "".join(cells))):
            raise table.error(
                table.rows[0],
                f"{quoted(cells[0])} is not a number, and the loss is mse; "
                f"to predict a class, end the network with Output({len(set(map(_key, cells)))})",
            )
        return np.array([[numbers.real(row, cell)] for row, cell in zip(table.rows, cells, strict=True)]), []
    return read_classes(table, cells, numbers, spec, may_learn)


def read_classes(
    table: Table, cells: list[str], numbers: Numbers, spec: DataSpec, may_learn: bool
) -> tuple[NDArray[Any], list[str]]:
    """A class or a one-hot row for each of the table's rows, and the classes' names if they have any."""
    is_binary = spec.loss == "binary_crossentropy" and spec.units == 1
    count = 2 if is_binary else spec.units
    classes = spec.classes
    key_of = {cell: _key(cell) for cell in set(cells)}
    keys = set(key_of.values())
    # Numbers are the classes themselves, unless they are as many other numbers, such as 1 to 5 stars.
    are_names = not all(map(is_number, keys)) or (len(keys) == count and keys != set(map(str, range(count))))
    if are_names and not classes and may_learn:
        classes = _learn_classes(table, cells, count)
    elif not classes and may_learn and len(keys) > 1 and all(key.lstrip("-").isdecimal() for key in keys):
        for row, cell in zip(table.rows, cells, strict=True):
            if not 0 <= int(key_of[cell]) < count:
                raise table.error(
                    row,
                    f"{quoted(cell)} is not a class from 0 to {count - 1}; "
                    f"correct the label, or end the network with Output({len(keys)}) for the data's {len(keys)} labels",
                )
    indices = {_key(name): index for index, name in enumerate(classes)}
    ids = np.empty(len(cells), np.int64)
    for position, (row, cell) in enumerate(zip(table.rows, cells, strict=True)):
        if classes and key_of[cell] not in indices:
            raise table.error(row, f"the label {quoted(cell)} is none of the model's: {', '.join(classes[:20])}")
        ids[position] = indices[key_of[cell]] if classes else numbers.identifier(row, cell, count, "a class")
    if is_binary or spec.labels.ids is not None:
        return ids, classes
    return (ids[:, None] == np.arange(count)).astype(np.float32), classes
