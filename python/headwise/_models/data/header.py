"""Finds a table's header, and drops what is not data."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..._io.log import log
from ..._io.numbers import is_number
from ..._io.tables import Row, Table
from ..._io.text import normalized
from .spec import DataSpec

TEXT_NAMES = frozenset(
    [
        "x",
        "text",
        "texts",
        "sentence",
        "review",
        "message",
        "comment",
        "content",
        "tweet",
        "body",
        "document",
        "question",
        "input",
        "inputs",
        "source",
        "src",
        "prompt",
        "tokens",
        "ids",
        "input_ids",
        "sequence",
    ]
)
LABEL_NAMES = frozenset(
    [
        "y",
        "label",
        "labels",
        "class",
        "category",
        "sentiment",
        "target",
        "targets",
        "output",
        "outputs",
        "tgt",
        "translation",
        "answer",
        "response",
        "tag",
        "tags",
        "topic",
        "intent",
        "rating",
        "score",
    ]
)
#: For a tagger. Of several in one table, the first counts.
WORD_NAMES = ("words", "word", "tokens", "token", "form")
TAG_NAMES = ("tags", "tag", "ner_tags", "ner", "labels", "label", "pos_tags", "upos", "pos")
_LANGUAGES = frozenset(
    [
        "english",
        "german",
        "french",
        "spanish",
        "italian",
        "chinese",
        "japanese",
        "russian",
        "en",
        "de",
        "fr",
        "es",
        "zh",
        "ja",
        "ru",
    ]
)
INDEX_NAMES = frozenset(("", "id", "index", "#", "no", "row", "unnamed:_0"))
_MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 200


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", normalized(cell).strip().casefold())


def first_named(wanted: Sequence[str], names: Sequence[str], columns: Sequence[int]) -> list[int]:
    """The column that has the earliest of the wanted names, if any has one."""
    return [column for name in wanted for column in columns if names[column] == name][:1]


def stem(name: str) -> str:
    """x0, x_1 and x.2 are all columns of x."""
    return re.sub(r"[_.]?\d+$", "", name)


def split_numbers(cell: str) -> list[str]:
    """A cell may hold a whole sequence: 3 1 4, or [3, 1, 4]."""
    if cell.startswith(("[", "(")) or ", " in cell:
        return re.sub(r"[][(),]", " ", cell).split()
    return [part for part in re.split(r"[ \t\n]+", cell) if part]


def holds_numbers(cell: str) -> bool:
    return all(map(is_number, split_numbers(cell)))


def _repeats(row: Row, names: list[str]) -> bool:
    return all(len(cell) < 200 and column_name(cell) == name for cell, name in zip(row.cells, names, strict=True))


def has_names(row: Row, spec: DataSpec, expected: Sequence[str], several_columns: bool) -> bool:
    """Whether it has a name that is expected, or common ones. Among several columns, one cell alone is a title."""
    sure = {"text", *(column_name(name) for name in expected if not is_number(name))}
    known = TEXT_NAMES | LABEL_NAMES | _LANGUAGES | set(map(column_name, spec.names))
    if spec.task == "each_token":
        known |= {*WORD_NAMES, *TAG_NAMES}
    names = [column_name(cell) for cell in row.filled() if len(cell) < 200]
    if len(names) > several_columns and not sure.isdisjoint(names):
        return True
    return sum(stem(name) in known or name in known for name in names) > several_columns


def _looks_like_header(head: Row, body: list[Row], classes: Sequence[str]) -> bool:
    """For a row with no known name: it is words over numbers, or a label that no other row has."""
    if head.cells == ["", *map(str, range(len(head.cells) - 1))]:
        return True  # pandas numbers columns that have no names.
    if not body or any(len(cell) > 40 or (cell and holds_numbers(cell)) for cell in head.cells):
        return False
    is_wide = len(head.cells) > 1
    names = list(map(column_name, head.cells))
    others = [row for row in body if not _repeats(row, names)]
    has_new_label, has_known_label = False, not set(names).isdisjoint(map(column_name, classes))
    for column, name in enumerate(names):
        values = [row.cells[column] for row in others]
        # A row of units or a slip must get the blame itself.
        sample = values[is_wide and len(values) > 1 : _SAMPLE_ROWS]
        if sample and 10 * sum(map(holds_numbers, sample)) >= 9 * len(sample):
            return True
        distinct = {value.casefold() for value in values}
        if is_wide and 3 * len(distinct) <= len(values):
            is_known = bool(name) and name in map(column_name, distinct)
            has_known_label |= is_known
            has_new_label |= bool(name) and not is_known
    # Where all rows repeat, one that does so as often as the rest is no header of joined files.
    repeats, kinds = len(body) - len(others), len({tuple(row.cells) for row in others})
    is_like_the_rest = repeats > 1 and 3 * kinds <= len(others) <= 2 * repeats * kinds
    return has_new_label and not (has_known_label or is_like_the_rest)


def _find_header(table: Table, spec: DataSpec, expected: Sequence[str]) -> tuple[int, bool]:
    """The first row that is no title, and whether it is a header."""
    top = table.rows[:_MOST_TITLE_ROWS]
    several_columns = 2 * sum(len(row.filled()) > 1 for row in table.rows[-_MOST_TITLE_ROWS:]) > 1

    def is_title(row: Row) -> bool:
        first, *others = row.filled()
        is_comment = first.startswith(("# ", "##")) or (first.startswith("#") and not others and several_columns)
        return is_comment or (several_columns and not others and not holds_numbers(first))

    first = next((index for index, row in enumerate(top) if not is_title(row)), 0)
    named = next((index for index, row in enumerate(top) if has_names(row, spec, expected, several_columns)), None)
    if named is not None and (
        named <= first or (all(len(row.filled()) <= 2 for row in top[:named]) and named - first <= 3)
    ):
        return named, True
    has_header = _looks_like_header(top[first], table.rows[first + 1 :], spec.classes)
    if has_header:
        log.info("%s: row %d is taken as the header", table.path, top[first].number)
    return first, has_header


def _first_text(table: Table, first: int) -> int:
    """With no header, what looks like a title may as well be a text that has no label."""
    body = table.rows[first : first + _SAMPLE_ROWS]
    column = max(range(table.width), key=lambda index: sum(map(len, {row.cells[index] for row in body})))
    while first > 0 and (text := table.rows[first - 1].cells[column]) and not text.startswith(("# ", "##")):
        if column_name(text) in TEXT_NAMES:
            break
        first -= 1
    return first


def _without_repeats(table: Table, head: list[str]) -> Table:
    """Files that were joined repeat their header. In one column, another spelling of it may as well be a text."""
    names = list(map(column_name, head))
    table = table.skipping([row for row in table.rows if row.cells == head or (len(head) > 1 and _repeats(row, names))])
    if not table.rows:
        raise ValueError(f"{table.path} has a header, but no rows")
    return table


def take_header(table: Table, spec: DataSpec, expected: Sequence[str], runs_on_text: bool) -> Table:
    """Without its title, and with its header apart. `expected` are names that the user gave or the model knows."""
    if table.header is not None:
        # A frame keeps the repeated header of the file that it was read from.
        may_repeat = table.width > 1 and not table.usual_columns and not any(map(is_number, table.header))
        return _without_repeats(table, table.header) if may_repeat else table
    first, has_header = _find_header(table, spec, expected)
    if runs_on_text and not has_header:
        first = _first_text(table, first)
    if first > 0:
        log.info("%s: the rows above row %d are taken as a title", table.path, table.rows[first].number)
        table = table.starting_at(first)
    if not has_header:
        return table

    head = table.rows[0]
    blanks = [number for number in table.blanks if number > head.number]
    table = replace(table, rows=table.rows[1:], blanks=blanks, header=head.cells)
    width = max(column for column, name in enumerate(head.cells) if name) + 1
    for row in table.rows:
        if any(row.cells[width:]):
            raise table.error(row, f"it has more cells than the header{table.quoting_hint}")
    # In a tagger's one column, "word" is as likely to be a word.
    is_word_list = len(head.cells) == 1 and spec.task == "each_token" and bool(table.rows)
    return table if is_word_list else _without_repeats(table, head.cells)
