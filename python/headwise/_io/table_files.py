"""The one reader of users' tables: CSV, TSV, xlsx and JSON Lines. Only the last is known by its name."""

from pathlib import Path

from . import json_lines
from .delimited import read_delimited
from .tables import Table, make_table
from .workbooks import SheetChoice, is_workbook, read_workbook


def read_table(path: Path, choice: SheetChoice, encoding: str | None = None) -> Table:
    if is_workbook(path):
        return make_table(path, "", read_workbook(path, choice))
    if choice.name is not None:
        raise ValueError(f"--sheet is {choice.name!r}, but {path} is no xlsx workbook")
    if path.suffix.lower() in (*json_lines.SUFFIXES, ".json"):
        return json_lines.read_json_lines(path, encoding)
    return make_table(path, *read_delimited(path, encoding))


def read_one_column(path: Path, encoding: str | None) -> Table:
    """A text file's rows, not split."""
    return make_table(path, *read_delimited(path, encoding, as_one_column=True))
