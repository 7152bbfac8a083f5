"""The rows of CSV and TSV files, as people and spreadsheets save them."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .tables import Row, tidy
from .text import read_text

#: In a tie the first wins: text and decimal numbers often hold commas, and seldom tabs.
_DELIMITERS = "\t;,|"
#: It stands for no delimiter. The csv module needs one, and Unicode keeps this character out of texts.
_NO_DELIMITER = "\uffff"
_SAMPLE_ROWS = 200
_MOST_CELL_CHARACTERS = 1 << 27
_FENCE = re.compile(r"``` ?\w*")
_MOST_ROWS_TO_FENCE = 20


def _parse(path: Path, text: str, delimiter: str, quotes: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        (line[0] for line in re.finditer(r".*\n|.+", text)),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield Row(number, list(map(tidy, cells)))
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {number + 1}: a quotation mark is not closed, or is misplaced ({error})"
        ) from None


def _fitness(path: Path, text: str, delimiter: str) -> tuple[float, float]:
    """The share of rows that the delimiter splits, and the share that have the commonest length."""
    lengths: list[int] = []
    with suppress(ValueError):  # The rows before a stray quotation mark still tell.
        rows = (row for row in _parse(path, text, delimiter, quotes=delimiter != "\t") if any(row.cells))
        lengths.extend(len(row.cells) for row in itertools.islice(rows, _SAMPLE_ROWS))
    split = Counter(length for length in lengths if length > 1)
    return (split.total() / len(lengths), max(split.values()) / len(lengths)) if split else (0, 0)


def _choose_delimiter(path: Path, text: str) -> str:
    fitness = {delimiter: _fitness(path, text, delimiter) for delimiter in _DELIMITERS}
    best = max(fitness, key=lambda delimiter: sum(fitness[delimiter]))
    if fitness[best][0] >= 0.5:
        return best
    # One column, or a few rows under a long title.
    return (
        "\t" if fitness["\t"][0] > 0 or path.suffix.lower() == ".tsv" else ";" if fitness[";"] > fitness[","] else ","
    )


def _check_for_swallowed_rows(path: Path, delimiter: str, rows: list[Row]) -> None:
    """A text that begins with a quotation mark and a later one that ends with one look like a single cell."""

    @functools.cache
    def values(column: int) -> set[str]:
        return {row.cells[column] for row in rows if column < len(row.cells)}

    for row in rows:
        whole = delimiter.join(row.cells)
        if "\n" not in whole or len(row.cells) == 1:
            continue
        lines = [line.split(delimiter) for line in whole.split("\n") if line]
        if not len(lines[0]) == len(lines[-1]) == len(row.cells):
            continue
        # Texts often hold the other delimiters, so there the lines must also have other rows' labels.
        others = [column for column, cell in enumerate(row.cells) if "\n" not in cell]
        if delimiter == "\t" or (
            others
            and all(len(line) == len(row.cells) for line in lines)
            and all(tidy(line[column]) in values(column) for line in lines for column in others)
        ):
            raise ValueError(
                f"{path}, row {row.number}: quotation marks join {len(lines)} lines into one row, though they look "
                "like rows of their own. If they are, put those texts in quotes and double their own marks, as in "
                '"""so"" good". If they are one row, save the table as xlsx'
            )


def _without_fence(rows: list[Row]) -> list[Row]:
    """A table that was copied from Markdown may stand between two lines of ```."""
    filled = [row for row in rows if any(row.cells)]
    if not filled or filled[-1].filled() != ["```"]:
        return rows
    opening = next((row for row in filled[:-1][:_MOST_ROWS_TO_FENCE] if _FENCE.fullmatch("".join(row.cells))), None)
    return rows if opening is None else [row for row in rows if opening is not row and row.number < filled[-1].number]


def read_delimited(path: Path, encoding: str | None, *, as_one_column: bool = False) -> tuple[str, list[Row]]:
    """The delimiter, and the rows. A delimiter that the file states always holds."""
    text = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    if stated := re.match(r'"?sep=(.)"?\n', text):
        delimiter, text = stated[1], text[stated.end() - 1 :]
    elif as_one_column:
        return "", _without_fence(list(_parse(path, text, _NO_DELIMITER)))
    else:
        delimiter = _choose_delimiter(path, text)
    try:
        rows = list(_parse(path, text, delimiter))
    except ValueError:
        if delimiter != "\t":
            raise
        # Programs write TSV with no quoting at all, and spreadsheets with it.
        rows = list(_parse(path, text, delimiter, quotes=False))
    _check_for_swallowed_rows(path, delimiter, rows)
    return delimiter, _without_fence(rows)
