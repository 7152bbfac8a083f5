"""Tells one column of texts that hold commas, semicolons or bars from a table of several columns."""

from collections.abc import Sequence

from ..._io.table_files import read_one_column
from ..._io.tables import Row, Table
from .header import has_names, holds_numbers
from .labels import are_labels
from .spec import DataSpec

_SAMPLE_ROWS = 200
#: A header may follow so many rows of a title that hold the delimiter.
_MOST_SPLIT_TITLES = 3


def _is_comment(row: Row) -> bool:
    return row.filled()[0].startswith(("# ", "##"))


def _ambiguous(table: Table, row: Row) -> ValueError:
    return table.error(
        row,
        f"{table.delimiter!r} may divide columns or belong to the text{table.quoting_hint}, "
        "and columns need a header that names each, with text among them",
    )


def with_whole_texts(table: Table, spec: DataSpec, expected: Sequence[str], encoding: str | None) -> Table:
    """For a model that needs only a text: `table` if it really has columns, and else its file's rows, not split."""
    rows = [row for row in table.rows if not _is_comment(row)] if table.delimiter else []
    split = [row for row in rows if any(row.cells[1:])][:_SAMPLE_ROWS]
    if not split:
        return table
    above = [row for row in rows if row.number < split[0].number]
    is_headed = any(has_names(row, spec, expected, several_columns=False) for row in above[:20])
    headers = split[: 1 if is_headed else _MOST_SPLIT_TITLES + 1]
    if any(has_names(row, spec, expected, several_columns=True) for row in headers):
        return table

    columns = [[row.cells[column] for row in split if row.cells[column]] for column in range(table.width)]
    if spec.task in ("whole", "each_token") and any(
        cells and 2 * sum(are_labels({cell}, spec) for cell in cells) >= len(cells) for cells in columns
    ):
        if is_headed and any(row.number > split[0].number and not any(row.cells[1:]) for row in rows):
            raise _ambiguous(table, split[0])
        return table
    sampled = sum(row.number <= split[-1].number or len(split) < _SAMPLE_ROWS for row in rows)
    has_numbers = any(2 * sum(map(holds_numbers, cells)) > sampled for cells in columns)
    if not spec.has_vocabulary and any(all(map(holds_numbers, row.filled())) for row in split):
        return table
    if is_headed:
        if has_numbers and table.delimiter in ",\t":
            raise _ambiguous(table, split[0])
        return read_one_column(table.path, encoding)
    if has_numbers or table.delimiter == "\t":
        return table
    # A source and its target are both phrases, and a text and its label are not.
    return _without_a_header(table, split[0], columns, 2 if spec.task == "encoder_decoder" else 1, encoding)


def _without_a_header(
    table: Table, first_split: Row, columns: list[list[str]], most_phrases: int, encoding: str | None
) -> Table:
    """Prose has a space after its punctuation, and not as much of it in every row."""
    is_even = not table.short_rows() - {row.number for row in table.rows if _is_comment(row)}
    try:
        whole = read_one_column(table.path, encoding)
    except ValueError:  # Quotes end before their row does, as those around a cell do.
        if is_even:
            return table
        raise _ambiguous(table, first_split) from None
    if whole.delimiter:
        return table
    texts = [text for text in whole.column(0) if table.delimiter in text]
    is_prose = 2 * sum(f"{table.delimiter} " in text and f'{table.delimiter}"' not in text for text in texts) > len(
        texts
    )
    if is_prose and not is_even:
        return whole
    phrases = sum(2 * sum(" " in cell for cell in cells) > len(cells) for cells in columns)
    if is_prose or not is_even or phrases > most_phrases:
        raise _ambiguous(table, first_split)
    return table
