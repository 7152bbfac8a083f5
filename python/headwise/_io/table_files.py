"""The one reader of users' tables: CSV, TSV and xlsx. The contents decide which, not the name."""

from pathlib import Path

from .delimited import read_delimited
from .tables import Table, make_table
from .workbooks import SheetChoice, is_workbook, read_workbook


def read_table(path: Path, choice: SheetChoice, encoding: str | None = None) -> Table:
    if is_workbook(path):
        return make_table(path, "", read_workbook(path, choice))
    if choice.name is not None:
        raise ValueError(f"--sheet is {choice.name!r}, but {path} is no xlsx workbook")
    return make_table(path, *read_delimited(path, encoding))


def read_one_column(path: Path, encoding: str | None) -> Table:
    """A text file's rows, not split."""
    return make_table(path, *read_delimited(path, encoding, as_one_column=True))
