"""The rows of one sheet of an xlsx workbook."""

import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cells import cell_text
from .formulas import Area, SavedValues
from .log import log
from .tables import Row
from .text import normalized

#: The first is Excel's own limit.
_MOST_ROWS, _MOST_CELLS, _MOST_UNPACKED_BYTES = 2**20, 10**8, 2**30
_SAMPLE_ROWS = 200
_ROWS_BETWEEN_NOTES = 100_000
_WHOLE_SHEET = (1, 1, None, None)


@dataclass(frozen=True)
class SheetChoice:
    #: The user's. Without one, it is the range called `range_name`, or else the sheet that holds a table.
    name: str | None = None
    range_name: str = ""
    #: Which rows can belong to the table.
    counts: Callable[[Row], bool] = lambda row: True
    #: Whether several tables get a warning, and not an error.
    takes_first: bool = False
    #: Reading stops after so many rows that hold anything.
    most_rows: int = _MOST_ROWS


class _ExplainedError(ValueError):
    """Its message is whole, unlike those of openpyxl."""


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{path} is an old .xls workbook, or has a password; save it as xlsx or CSV, without one")
    return start == b"PK\3\4"


def _shown(value: Any) -> str:
    return str(value).upper() if isinstance(value, bool) else cell_text(value)


def _rows(values: SavedValues, sheet: Any, most_filled: int, area: Area = _WHOLE_SHEET) -> Iterator[Row]:
    cells = filled = 0
    lines = itertools.islice(values.lines(sheet, area), _MOST_ROWS)
    for number, line in enumerate(lines, area[1] or 1):
        cells += len(line)
        if cells > _MOST_CELLS:
            raise ValueError(f"it has over {_MOST_CELLS:,} cells")
        # An empty row is one of the sheet's, as a line of delimiters is of a CSV's.
        row = Row(number, ["", ""] if line.count(None) == len(line) else list(map(_shown, line)))
        yield row
        if not any(row.cells):
            continue
        filled += 1
        if filled == most_filled:
            return
        if filled % _ROWS_BETWEEN_NOTES == 0:
            log.info("%d rows are read", filled)


def _likeness_to_a_table(values: SavedValues, sheet: Any, choice: SheetChoice) -> tuple[bool, bool, bool]:
    """Whether it has rows of several cells, rows that count, and anything at all."""
    filled = [row for row in _rows(values, sheet, _SAMPLE_ROWS) if any(row.cells)]
    counted = [row for row in filled if choice.counts(row)]
    return sum(len(row.filled()) > 1 for row in counted) > 1, bool(counted), bool(filled)


def _choose_sheet(path: Path, book: Any, values: SavedValues, choice: SheetChoice) -> Any:
    if choice.name is not None:
        for sheet in book.worksheets:
            if normalized(sheet.title).strip().casefold() == normalized(choice.name).strip().casefold():
                return sheet
        raise _ExplainedError(f"{path} has no sheet {choice.name!r}; it has {', '.join(book.sheetnames)}")
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if len(sheets) == 1:
        return sheets[0]
    likeness = [_likeness_to_a_table(values, sheet, choice) for sheet in sheets]
    best = max(likeness)
    first, *others = (sheet for sheet, own in zip(sheets, likeness, strict=True) if own == best)
    if not others or not any(best):
        log.info("%s: reading the sheet %s", path, first.title)
        return first
    found = f"{path} has tables in the sheets {', '.join(sheet.title for sheet in (first, *others))}"
    if not choice.takes_first:
        raise _ExplainedError(f"{found}; name one with --sheet")
    log.warning("%s; the first is read, and --sheet names another", found)
    return first


def _chosen_rows(path: Path, book: Any, values: SavedValues, choice: SheetChoice) -> list[Row]:
    from openpyxl.utils import range_boundaries

    header = []
    area: Area = _WHOLE_SHEET
    if choice.name is not None or choice.range_name not in book.defined_names:
        sheet = _choose_sheet(path, book, values, choice)
    else:
        title, cells = next(book.defined_names[choice.range_name].destinations)
        left, top, right, bottom = range_boundaries(cells)
        if book.properties.creator == "Headwise" and left and right:  # Our labels are on its left.
            left -= 1
            header = [Row(0, ["token", *["number"] * (right - left)])]
        sheet, area = book[title], (left, top, right, bottom)
    rows = [*header, *_rows(values, sheet, choice.most_rows, area)]
    if address := values.uncalculated(sheet.title):
        raise _ExplainedError(
            f"{path}, sheet {sheet.title}: the formula in {address} was never calculated, since a program wrote it. "
            "Open the file in a spreadsheet, recalculate it (Ctrl+Shift+F9 in LibreOffice) and save it"
        )
    return rows


def read_workbook(path: Path, choice: SheetChoice) -> list[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(), path.open("rb") as file:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {_MOST_UNPACKED_BYTES >> 20} MB")
            warnings.simplefilter("ignore")  # About styles and extensions, which are not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return _chosen_rows(path, book, SavedValues(file, archive), choice)
    except (_ExplainedError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises whatever its parsers do.
        raise ValueError(f"{path} cannot be read as an xlsx workbook ({error}); save it as xlsx or CSV") from None
