"""The rows of CSV and TSV files, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .tables import Row, tidy
from .text import read_text

#: In a tie the first wins: text and decimal numbers often hold commas, and seldom tabs.
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200
_MOST_CELL_CHARACTERS = 1 << 27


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
    try:
        rows = _parse(path, text, delimiter, quotes=delimiter != "\t")
        rows = (row for row in rows if any(row.cells))
        lengths.extend(len(row.cells) for row in itertools.islice(rows, _SAMPLE_ROWS))
    except ValueError:
        pass  # The rows before a stray quotation mark still tell.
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


def read_delimited(path: Path, encoding: str | None) -> tuple[str, list[Row]]:
    """The delimiter, and the rows."""
    text = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    if stated := re.match(r'"?sep=(.)"?\n', text):
        delimiter, text = stated[1], text[stated.end() - 1 :]
    else:
        delimiter = _choose_delimiter(path, text)
    try:
        rows = list(_parse(path, text, delimiter))
    except ValueError:
        if delimiter != "\t":
            raise
        # Programs write TSV with no quoting at all, and spreadsheets with it.
        rows = list(_parse(path, text, delimiter, quotes=False))
    return delimiter, rows
