"""A user's matrix from CSV or xlsx: a row for each token, perhaps with a title, a header and a column of labels."""

from pathlib import Path

import numpy as np

from ..._io.log import log
from ..._io.numbers import Numbers, is_number
from ..._io.table_files import read_table
from ..._io.tables import Row, Table, quoted
from ..._io.workbooks import SheetChoice
from .example import MOST_TOKENS, MOST_WIDTH, Matrix

_MOST_BYTES = 2**25
#: Room for a title and notes around the largest matrix.
_MOST_ROWS = 8 * MOST_TOKENS
_LABEL_HEADINGS = frozenset(("", "label", "labels", "name", "token", "tokens", "word", "words"))
_COUNT_HEADINGS = frozenset(("#", "id", "index", "no", "no.", "pos", "position", "row", "step"))
_FAILED_NUMBERS = frozenset(("nan", "inf", "-inf", "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?"))


def _looks_numeric(cell: str) -> bool:
    return is_number(cell) or cell.lower() in _FAILED_NUMBERS


def _has_numbers(row: Row) -> bool:
    return any(map(_looks_numeric, row.cells))


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(first + number) for number in range(len(cells))] for first in (0, 1))


def _strip_surroundings(table: Table) -> list[str] | None:
    """Drops the rows of words above and below the numbers, and returns the last of those above, if it is a header."""
    has_numbers = list(map(_has_numbers, table.rows))
    if not any(has_numbers):
        raise ValueError(f"{table.path} holds no numbers")
    first, end = has_numbers.index(True), len(has_numbers) - has_numbers[::-1].index(True)
    top = table.rows[first].cells
    # Columns may be numbered, beside the headings of the labels. pandas leaves that corner empty.
    numbered = [cell for cell in top if cell.lower() not in _LABEL_HEADINGS | _COUNT_HEADINGS]
    if end - first > 1 and top[0] not in numbered and _counts_up(numbered):
        log.info("%s: row %d is taken as the header", table.path, table.rows[first].number)
        first += 1
    for row in table.rows[end:]:
        log.warning("%s, row %d: it has no numbers, and is not read", table.path, row.number)
    above = table.rows[first - 1] if first else None
    body = table.rows[first:end]
    used = [column for column in range(len(top)) if any(row.cells[column] for row in body)]
    table.rows = [Row(row.number, [row.cells[column] for column in used]) for row in body]
    header = [above.cells[column].lower() for column in used] if above else []
    return header if all(header[1:]) and len(header) > 1 else None


def read_matrix(path: Path, name: str, sheet: str | None, encoding: str | None) -> tuple[list[str] | None, Matrix]:
    """The tokens' labels, if the file has any, and their numbers."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over {_MOST_BYTES >> 20} MB, far more than a worksheet takes")
    table = read_table(path, SheetChoice(sheet, name, _has_numbers, takes_first=True, most_rows=_MOST_ROWS), encoding)
    header = _strip_surroundings(table)
    columns = list(zip(*(row.cells for row in table.rows), strict=True))
    wordy = [
        index
        for index, cells in enumerate(columns)
        if 2 * sum(bool(cell) and not _looks_numeric(cell) for cell in cells) > len(cells)
    ]
    for index in wordy[1:]:
        log.warning("%s: the column that begins with %s holds words, and is not read", path, quoted(columns[index][0]))
    headings = list(enumerate(header or []))
    counting = [index for index, heading in headings if heading in _COUNT_HEADINGS and index not in wordy]
    for index in counting:
        log.info("%s: the column %s numbers the rows, and is no feature", path, quoted(headings[index][1]))
    labelling = wordy + [index for index, heading in headings if heading in _LABEL_HEADINGS] + counting
    numeric = [index for index in range(len(columns)) if index not in labelling]
    if len(table.rows) > MOST_TOKENS or not 1 <= len(numeric) <= MOST_WIDTH:
        raise ValueError(
            f"{path} has {len(table.rows):,} rows of {len(numeric):,} numbers; "
            f"expected at most {MOST_TOKENS} rows of 1 to {MOST_WIDTH}"
        )
    if header is None and len(numeric) > 2 and table.rows[0].cells[0] == "0" and _counts_up(table.rows[0].cells):
        log.warning("%s, row %d: it is read as a token; if it is a header, remove it", path, table.rows[0].number)
    if len(table.rows) > 1 and len(numeric) > 1 and _counts_up(list(columns[numeric[0]])):
        log.warning(
            "%s: the first column of numbers is read as a feature; if it numbers the rows, head it 'position'", path
        )
    numbers = Numbers(table, numeric)
    matrix = np.array([[numbers.real(row, row.cells[index]) for index in numeric] for row in table.rows])
    labels = list(columns[labelling[0]]) if labelling else None
    is_named_total = labels is not None and len(labels) > 1 and labels[-1].lower().startswith(("total", "sum"))
    if labels and is_named_total and np.allclose(matrix[:-1].sum(axis=0), matrix[-1]):
        log.warning("%s, row %d: it is the total of the others, and is not read", path, table.rows[-1].number)
        return labels[:-1], matrix[:-1]
    return labels, matrix
