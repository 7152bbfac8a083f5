"""Which of a table's columns hold which of a model's arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._io.tables import Table
from .header import INDEX_NAMES, column_name, holds_numbers, split_numbers, stem

#: For each array's name, its columns in order.
Roles = dict[str, list[int]]
_MOST_LISTED = 12


@dataclass
class Layout:
    table: Table
    is_text: bool = False
    #: Whether a cell may hold several numbers.
    is_packed: bool = False
    roles: Roles = field(default_factory=dict)
    #: Rows of any length, whose last number is the label wherever it stands.
    label_ends_row: bool = False

    def __post_init__(self) -> None:
        self.names = [column_name(cell) for cell in self.table.header or []]
        self._places: dict[str, list[int]] = defaultdict(list)
        for column, name in enumerate(self.names):
            self._places[name].append(column)

    def find(self, name: str) -> int | None:
        """In any letter case, unless that alone tells two columns apart."""
        found = self._places.get(column_name(name), [])
        if len(found) > 1 and self.table.header:
            found = [column for column in found if self.table.header[column] == name.strip()]
            if len(found) != 1:
                raise ValueError(f"{self.table.path} has several columns called {name}; rename all but one")
        return found[0] if found else None

    def require(self, name: str, flag: str) -> list[int]:
        """`x` also stands for x0, x1 and so on."""
        if (column := self.find(name)) is not None:
            return [column]
        if numbered := [column for column, own in enumerate(self.names) if stem(own) == column_name(name)]:
            return numbered
        raise ValueError(f"{flag} names {name}, but {self.table.path} has {self.listing(range(self.table.width))}")

    def but_the_index(self, array_names: Sequence[str]) -> list[int]:
        has_index = len(self.names) > 1 and self.names[0] in INDEX_NAMES and self.names[0] not in array_names
        return list(range(has_index, self.table.width))

    def has_lists(self, columns: Sequence[int]) -> bool:
        cells = (row.cells[column] for row in self.table.rows for column in columns)
        return any((" " in cell or cell[:1] in "[(" or "\n" in cell) and _is_list(cell) for cell in cells)

    def titles(self, columns: Sequence[int]) -> str:
        header = self.table.header
        titles = [(header and header[column]) or f"column {column + 1}" for column in columns]
        return ", ".join(titles if len(titles) <= _MOST_LISTED else [*titles[: _MOST_LISTED - 2], "…", titles[-1]])

    def listing(self, columns: Sequence[int]) -> str:
        if self.table.header:
            return f"the column{'s' * (len(columns) != 1)} {self.titles(columns)}"
        return f"{len(columns)} column{'s' * (len(columns) != 1)} and no header"


def _is_list(cell: str) -> bool:
    return (len(split_numbers(cell)) > 1 or cell.startswith("[")) and holds_numbers(cell)
