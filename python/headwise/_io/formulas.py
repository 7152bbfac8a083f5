"""Finds a workbook's formulas that were never calculated.

A spreadsheet saves each formula with its value. Libraries that write workbooks cannot calculate: openpyxl saves no
value, and XlsxWriter saves 0 unless it is given one. Both ask that the workbook be calculated when it is opened.
Nothing in the file tells that 0 from one that the program gave, so a column is judged by where its zeros stand.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO, Any

#: The left, top, right and bottom of a range. None is the sheet's edge.
Area = tuple[Any, ...]
_FORMULA_TAG = re.compile(rb"<(\w{1,20}:)?f[\s/>]")
_AWAITS_CALCULATION = re.compile(rb"""\b(fullCalcOnLoad=["'](1|true)|calcOnSave=["'](0|false))""")


def _any_part_has(archive: zipfile.ZipFile, folder: str, pattern: re.Pattern[bytes]) -> bool:
    """Far quicker than parsing, which most workbooks then need only once."""
    for name in archive.namelist():
        if name.rpartition("/")[0].endswith(folder):
            with archive.open(name) as part:
                text = b""
                while block := part.read(1 << 20):
                    text = text[-32:] + block
                    if pattern.search(text):
                        return True
    return False


def _cells(sheet: Any, area: Area, *, values_only: bool) -> Iterator[Any]:
    left, top, right, bottom = area
    sheet.reset_dimensions()  # Some programs state them wrongly.
    yield from sheet.iter_rows(top, bottom, left, right, values_only=values_only)


def _first_placeholder(column: dict[str, bool]) -> str | None:
    """A program that gives every value leaves few zeros, or leaves them scattered among the others."""
    zeros = [address for address, is_zero in column.items() if is_zero]
    stretches_of_values = sum(not is_zero for is_zero, _ in groupby(column.values()))
    return zeros[0] if 2 * len(zeros) >= len(column) and stretches_of_values <= 1 else None


class SavedValues:
    """Reads the values that sheets were saved with, and notes the formulas among them that have none."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        import openpyxl

        # openpyxl gives either the values or the formulas, and says that any workbook awaits calculation.
        has_formulas = _any_part_has(archive, "worksheets", _FORMULA_TAG)
        self._formulas = openpyxl.load_workbook(file, read_only=True) if has_formulas else None
        self._may_have_placeholders = (
            self._formulas is not None
            and self._formulas.properties.creator != "Headwise"  # Our worksheets have every value.
            and _any_part_has(archive, "xl", _AWAITS_CALCULATION)
        )
        #: By sheet, a formula that has no value.
        self._missing: dict[str, str] = {}
        #: By sheet, column and address: whether a formula was saved as 0.
        self._columns: dict[str, dict[int, dict[str, bool]]] = {}

    def lines(self, sheet: Any, area: Area) -> Iterator[Sequence[Any]]:
        if self._formulas is None:
            yield from _cells(sheet, area, values_only=True)
            return
        self._columns[sheet.title] = defaultdict(dict)
        both = (_cells(view, area, values_only=False) for view in (sheet, self._formulas[sheet.title]))
        for saved, written in zip(*both, strict=True):
            yield [
                self._result(sheet.title, cell) if source.data_type == "f" else cell.value
                for cell, source in zip(saved, written, strict=True)
            ]

    def _result(self, title: str, cell: Any) -> Any:
        # A formula that gave an empty text has no value either, but it has a type.
        if cell.value is None and cell.data_type != "str":
            self._missing.setdefault(title, cell.coordinate)
            return 0  # So that its sheet still looks like the table that it is.
        if self._may_have_placeholders:
            # In a cell that is formatted as a date, 0 arrives as a time.
            is_zero = cell.value in (0, None) or (cell.is_date and str(cell.value) in ("00:00:00", "0:00:00"))
            self._columns[title][cell.column][cell.coordinate] = is_zero
        return cell.value

    def uncalculated(self, title: str) -> str | None:
        """The address of such a formula among the lines that were read from this sheet."""
        zeros = filter(None, map(_first_placeholder, self._columns.get(title, {}).values()))
        return self._missing.get(title) or next(zeros, None)
