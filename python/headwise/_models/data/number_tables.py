"""A table's token ids or other numbers as arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._io.numbers import Numbers
from ..._io.tables import Table
from .arrays import Arrays
from .header import holds_numbers, split_numbers
from .labels import read_labels
from .layout import Layout
from .spec import ArraySpec, DataSpec


def _take(table: Table, columns: list[int], is_packed: bool, may_end_early: bool) -> list[list[str]]:
    rows = []
    for row in table.rows:
        cells = [row.cells[column] for column in columns]
        if is_packed:
            cells = [part for cell in cells for part in _parts(cell)]
        while may_end_early and cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
    return rows


def _parts(cell: str) -> list[str]:
    parts = split_numbers(cell) if holds_numbers(cell) else [cell]
    return [cell] if parts == [cell] else parts


def _cells(layout: Layout, table: Table, spec: DataSpec, arrays: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each array's name, each row's cells."""
    if layout.label_ends_row:
        rows = _take(table, [*layout.roles[spec.names[0]], *layout.roles["y"]], False, True)
        both = {spec.names[0]: [cells[:-1] for cells in rows], "y": [cells[-1:] for cells in rows]}
        return {name: both[name] for name in arrays}
    exact = {slot.name for slot in spec.inputs if slot.ids is None and slot.size}
    return {name: _take(table, layout.roles[name], layout.is_packed, name not in exact) for name in arrays}


def _to_array(
    table: Table, numbers: Numbers, rows: list[list[str]], slot: ArraySpec, length: int, may_pad: bool
) -> NDArray[Any]:
    meaning = "a class" if slot.name == "y" else "a token id"
    array = np.zeros((len(rows), length), np.float64 if slot.ids is None else np.int32)
    for values, row, cells in zip(array, table.rows, rows, strict=True):
        if len(cells) > length or (len(cells) < length and not may_pad):
            hint = "; shorter rows need mask_zero=true in the Embedding" if slot.ids and len(cells) < length else ""
            raise table.error(row, f"{slot.name} has {len(cells)} numbers; expected {length}{hint}")
        values[: len(cells)] = [
            numbers.real(row, cell) if slot.ids is None else numbers.identifier(row, cell, slot.ids, meaning)
            for cell in cells
        ]
    try:
        return array.reshape(len(rows), -1, *(size or 1 for size in slot.shape[1:]))
    except ValueError:
        raise ValueError(f"{table.path}: {slot.name} has {length} numbers a row, which is no {slot.shape}") from None


def _numbers(layout: Layout, table: Table) -> Numbers:
    return Numbers(table, [column for columns in layout.roles.values() for column in columns])


def read_inputs(layout: Layout, table: Table, spec: DataSpec) -> Arrays:
    """With the batch first. `table` has some of the layout's rows."""
    cells, numbers = _cells(layout, table, spec, spec.names[:-1]), _numbers(layout, table)
    arrays: Arrays = {}
    for slot in spec.inputs:
        longest = max(map(len, cells[slot.name]))
        size = slot.size or max(longest, 1)
        # One more token than the length is a language model's text with its last label.
        length = longest if spec.is_language_model and "y" not in layout.roles and longest == size + 1 else size
        arrays[slot.name] = _to_array(table, numbers, cells[slot.name], slot, length, slot.name in spec.masked)
    return arrays


def read_targets(
    layout: Layout, table: Table, inputs: Arrays, spec: DataSpec, may_learn: bool
) -> tuple[NDArray[Any], list[str]]:
    """y, and the classes' names."""
    cells, numbers = _cells(layout, table, spec, ["y"])["y"], _numbers(layout, table)
    longest = max(map(len, cells))
    if longest <= 1 and (len(spec.output_shape) == 1 or spec.output_shape[0] != 1):
        return read_labels(table, [own[0] if own else "" for own in cells], numbers, spec, may_learn)
    stream = spec.inputs[-1 if spec.task == "encoder_decoder" else 0].name
    is_padded = spec.task != "whole" and spec.labels.ids is not None and stream in spec.masked
    for row, labels, tokens in zip(table.rows, cells, inputs[stream], strict=True):
        if is_padded and tokens[len(labels) :].any():
            raise table.error(row, f"y has {len(labels)} labels, which is fewer than {stream} has tokens")
    length = spec.labels.size or (inputs[stream].shape[1] if is_padded else longest)
    return _to_array(table, numbers, cells, spec.labels, length, is_padded), []
