"""Values that have types, as the cells of a table: those of a workbook, of JSON and of Python."""

import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .tables import Row, StoredNumber, Table, tidy
from .text import SPACES, normalized

_SPACES = re.compile(f"[{SPACES}]+")


def cell_text(value: Any) -> str:
    """A list's items are joined by spaces, so that a space inside an item becomes an underscore."""
    if isinstance(value, str):
        return tidy(normalized(value))
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if isinstance(value, float):
        if math.isfinite(value):
            return StoredNumber(repr(value).removesuffix(".0"))
        return "" if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return " ".join(_SPACES.sub("_", cell_text(x)) if isinstance(x, str) else cell_text(x) for x in value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return ""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        raise ValueError("it has bytes; decode them to a string")
    return cell_text(str(value))


def table_of_values(
    path: Path, row_word: str, names: Sequence[Any], rows: Iterable[tuple[int, Sequence[Any]]]
) -> Table:
    """Each row is its number and a value for each name. Blank rows keep their places, even at the end."""
    table = Table(path, "", [], header=[cell_text(name) for name in names], row_word=row_word)
    for number, values in rows:
        row = Row(number, [])
        try:
            row.cells = list(map(cell_text, values))
            "".join(row.cells).encode()
        except UnicodeEncodeError:
            raise table.error(row, "it has half of a surrogate pair, which is not valid Unicode") from None
        except RecursionError:
            raise table.error(row, "its lists are nested too deep") from None
        except ValueError as error:
            raise table.error(row, str(error)) from None
        if any(row.cells):
            table.rows.append(row)
        else:
            table.blanks.append(number)
    if not table.rows:
        table.rows, table.blanks = [Row(number, [""] * len(names)) for number in table.blanks], []
    if not table.rows or not names:
        raise ValueError(f"{path} is empty")
    return table


def table_of_records(path: Path, row_word: str, records: Sequence[tuple[int, Mapping[Any, Any]]]) -> Table:
    """With a column for each key that any record has."""
    names = list(dict.fromkeys(key for _, record in records for key in record))
    if len(names) * len(records) > 100 * sum(len(record) for _, record in records) + 10**6:
        raise ValueError(f"{path} has {len(names)} different keys; expected the same few in each {row_word}")
    rows: Iterator[tuple[int, list[Any]]] = ((number, list(map(record.get, names))) for number, record in records)
    table = table_of_values(path, row_word, names, rows)
    for column, name in enumerate(names):
        if (first := next((number for number, record in records if name not in record), None)) is not None:
            table.first_without[column] = first
    return table
