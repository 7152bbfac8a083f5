"""Numbers in a table's cells, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence

from .tables import Row, StoredNumber, Table, quoted

_NUMBER = re.compile(r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?", re.ASCII)
#: 1,234 and 1.234 can each be either of two numbers.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TIDY = str.maketrans({"−": "-", "\xa0": "", "\u202f": "", "'": "", "\u2019": ""})


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.translate(_TIDY)) is not None


def _decimal_mark(text: str) -> str | None:
    """The mark that this number shows to be the decimal one, if it does."""
    marks = [character for character in text if character in ".,"]
    if not marks or _AMBIGUOUS.fullmatch(text):
        return None
    repeats = marks.count(marks[-1]) > 1
    return {".": ",", ",": "."}[marks[-1]] if repeats else marks[-1]


class Numbers:
    """Reads the numbers of some columns, by the one convention that their cells show."""

    def __init__(self, table: Table, columns: Sequence[int]) -> None:
        self._table = table
        cells = (row.cells[column] for row in table.rows for column in columns)
        typed = (cell for cell in cells if not (cell.isdigit() or isinstance(cell, StoredNumber)) and is_number(cell))
        marks = {_decimal_mark(cell.translate(_TIDY)) for cell in typed} - {None}
        self._mark = marks.pop() if len(marks) == 1 else None

    def real(self, row: Row, cell: str, *, whole: bool = False) -> float:
        if isinstance(cell, StoredNumber):
            return float(cell)
        text = cell.translate(_TIDY)
        if not _NUMBER.fullmatch(text):
            raise self._table.error(row, f"{quoted(cell) if cell else 'an empty cell'} is not a number")
        mark = _decimal_mark(text) or self._mark
        if mark is None and _AMBIGUOUS.fullmatch(text) and ("," in text or whole or self._table.delimiter == ";"):
            raise self._table.error(
                row,
                f"{quoted(cell)} may have a decimal mark or a thousands separator; save the file without the latter",
            )
        mark = mark or "."
        grouping = "," if mark == "." else "."
        is_grouped_well = grouping not in text or re.match(rf"[+-]?\d{{1,3}}(\{grouping}\d{{3}})+(\{mark}\d*)?$", text)
        value = float(text.replace(grouping, "").replace(mark, ".")) if is_grouped_well else math.nan
        if not math.isfinite(value):
            raise self._table.error(row, f"{quoted(cell)} is not a finite number")
        return value

    def identifier(self, row: Row, cell: str, limit: int, meaning: str) -> int:
        value = int(cell) if cell.isascii() and cell.isdigit() and len(cell) < 19 else self.real(row, cell, whole=True)
        if not (0 <= value < limit and value == int(value)):
            raise self._table.error(row, f"{quoted(cell)} is not {meaning} from 0 to {limit - 1}")
        return int(value)
