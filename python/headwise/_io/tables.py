"""A table's cells as text, whatever file they came from."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path


class StoredNumber(str):
    """A cell that was stored as a number, whose point is therefore a decimal one."""

    __slots__ = ()


@dataclass(slots=True)
class Row:
    #: As a spreadsheet shows it.
    number: int
    cells: list[str]
    #: How many of its cells were added to make it as long as the others.
    padding: int = 0

    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass
class Table:
    """Rows of equal length, with no space around a cell and no empty column."""

    path: Path
    #: Empty unless it is CSV or TSV.
    delimiter: str
    rows: list[Row]
    #: The numbers of the rows that hold no data, which are not in `rows`.
    blanks: list[int] = field(default_factory=list)
    #: The cells of those among `blanks` that are not empty, such as a repeated header.
    skipped: dict[int, list[str]] = field(default_factory=dict)
    #: For records: by column, the number of the first row that lacks its key.
    first_without: dict[int, int] = field(default_factory=dict)
    header: list[str] | None = None
    #: What a row's number counts, for messages.
    row_word: str = "row"
    #: Where the data has no names of its own: those that were made up for its input and then its label.
    usual_columns: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    @property
    def quoting_hint(self) -> str:
        return self.delimiter and f"; a text that holds {self.delimiter!r} needs quotes"

    def error(self, row: Row, message: str) -> ValueError:
        return ValueError(f"{self.path}, {self.row_word} {row.number}: {message}")

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def row_lengths(self) -> tuple[list[int], int]:
        """Each row's cells up to its last filled one, and the commonest of those numbers."""
        lengths = [max(column for column, cell in enumerate(row.cells) if cell) + 1 for row in self.rows]
        return lengths, Counter(lengths).most_common(1)[0][0]

    def short_rows(self) -> set[int]:
        """The numbers of the rows that lack a delimiter, so that their cells may have shifted. `1,2,` lacks none."""
        least = min(row.padding for row in self.rows)
        return {row.number for row in self.rows if self.delimiter and row.padding > least}

    def starting_at(self, index: int) -> "Table":
        rest = make_table(self.path, self.delimiter, self.rows[index:])
        return replace(rest, blanks=[number for number in self.blanks if number > rest.rows[0].number])

    def blank_places(self) -> list[int]:
        """For each blank row, how many of `rows` come before it."""
        numbers = [row.number for row in self.rows]
        return [bisect(numbers, blank) for blank in self.blanks]

    def skipping(self, rows: list[Row]) -> "Table":
        """These rows get no prediction, but keep their places and cells."""
        skipped = {row.number: row.cells for row in rows}
        kept = [row for row in self.rows if row.number not in skipped]
        return replace(self, rows=kept, blanks=sorted([*self.blanks, *skipped]), skipped=self.skipped | skipped)

    def with_blanks_as_rows(self) -> "Table":
        rows = self.rows + [Row(number, [""] * self.width) for number in self.blanks if number not in self.skipped]
        return replace(self, rows=sorted(rows, key=lambda row: row.number), blanks=sorted(self.skipped))


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:40] + "…")


def tidy(cell: str) -> str:
    return cell.strip().strip("\u200b\ufeff")


def make_table(path: Path, delimiter: str, all_rows: list[Row]) -> Table:
    rows = [row for row in all_rows if any(row.cells)]
    used = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    if not used:
        raise ValueError(f"{path} is empty")
    if len(used) * len(rows) > 100 * sum(len(row.cells) for row in rows) + 10**6:
        widest = max(rows, key=lambda row: len(row.cells))
        raise ValueError(f"{path}, row {widest.number}: it has {len(widest.cells)} cells, far more than the other rows")

    def is_a_blank_row(row: Row) -> bool:
        """An empty line is a row only in one column. Spreadsheets pad the end, but not with a lone `""`."""
        if row.number > rows[-1].number:
            return len(used) == 1 and row.cells == [""]
        if row.number < rows[0].number and not row.cells:
            return False
        return len(used) == 1 or len(row.cells) > 1

    blanks = [row.number for row in all_rows if not any(row.cells) and is_a_blank_row(row)]
    for row in rows:
        if len(row.cells) != len(used) or used[-1] >= len(used):
            row.padding += len(used) - bisect(used, len(row.cells) - 1)
            row.cells = [row.cells[column] if column < len(row.cells) else "" for column in used]
    return Table(path, delimiter, rows, blanks)
