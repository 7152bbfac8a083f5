"""Lists of strings, and the columns and frames of pandas and its like, as tables. None of those is imported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..._io.cells import cell_text, table_of_records, table_of_values
from ..._io.tables import Table
from .arrays import select
from .header import LABEL_NAMES, column_name
from .spec import DataSpec

_NAME = Path("the data")


def _is_list(values: Any) -> bool:
    return isinstance(values, list | tuple) or (getattr(values, "ndim", 0) > 0 and not hasattr(values, "columns"))


def holds_objects(values: Any) -> bool:
    """Whether it is a list, a column or a frame with strings, or lists of strings, and so is no array of numbers."""
    if hasattr(values, "columns"):
        return np.asarray(values).dtype.kind in "OSTU"
    if not _is_list(values) or hasattr(values, "detach"):
        return False
    if hasattr(values, "dtype"):
        return getattr(values.dtype, "kind", "O") in "OSTU"
    for value in values:
        if isinstance(value, str | bytes) or holds_objects(value):
            return True
        is_missing = len(value) == 0 if _is_list(value) else cell_text(value) == ""
        if not is_missing:
            return False
    return False


def as_list(name: Any, values: Any) -> list[Any]:
    if hasattr(values, "columns") and len(values.columns) == 1:
        values = values[values.columns[0]]
    if not _is_list(values) and not isinstance(values, range):
        raise TypeError(f"{name} is a {type(values).__name__}; expected a list or a column, with a value for each row")
    return list(values)


def table_of_columns(columns: Mapping[Any, Any]) -> Table:
    lists = {name: as_list(name, values) for name, values in columns.items()}
    first, count = next((name, len(values)) for name, values in lists.items())
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} rows, but {first} has {count}")
    return table_of_values(_NAME, "index", list(lists), enumerate(zip(*lists.values(), strict=True)))


def _is_one_array(names: Iterable[Any], spec: DataSpec, has_y: bool) -> bool:
    """Whether a frame of numbers is the first input as it stands, with no columns to choose."""
    own = [column_name(str(name)) for name in names]
    if not set(own).isdisjoint(column_name(name) for names in spec.columns.values() for name in names):
        return False
    return has_y or len(own) == spec.inputs[0].size or (LABEL_NAMES.isdisjoint(own) and spec.inputs[0].ids is not None)


def as_table(x: Any, y: Any, spec: DataSpec, are_columns_named: bool) -> Table | None:
    """None if it is arrays. `y` becomes the last column."""
    if isinstance(x, Sequence) and x and all(isinstance(row, Mapping) for row in x) and y is None:
        return table_of_records(_NAME, "index", list(enumerate(x)))
    if hasattr(x, "columns"):
        if not (holds_objects(x) or holds_objects(y) or are_columns_named) and _is_one_array(
            x.columns, spec, y is not None
        ):
            return None
        if len(set(x.columns)) < len(x.columns):
            raise ValueError("the frame has several columns of one name; rename all but one")
        columns = {name: x[name] for name in x.columns}
    elif isinstance(x, Mapping):
        keys = select(x, spec.names)[0]
        columns = {key: x[key] for key in keys.values()} if spec.names[0] in keys else dict(x)
        if not any(map(holds_objects, columns.values())):
            return None
        if len(columns) == len(x) and spec.names[0] in keys and y is None and not are_columns_named:
            return replace(table_of_columns(columns), usual_columns=list(columns))
        columns = dict(x)
    elif holds_objects(x) or holds_objects(y):
        columns = {"x": x} if y is None else {"x": x, "y": y}
        return replace(table_of_columns(columns), usual_columns=list(columns))
    else:
        return None
    if y is not None:
        name = "label"
        while name in map(column_name, map(str, columns)):
            name += "_"
        columns[name] = y
    return table_of_columns(columns)
