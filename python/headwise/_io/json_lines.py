"""JSON Lines: each line is an object, whose keys name the columns."""

import json
from pathlib import Path
from typing import Any

from .cells import table_of_records
from .tables import Table
from .text import read_text

SUFFIXES = (".jsonl", ".ndjson")
_EXPECTED = 'expected one whole object on each line, such as {"text": "so good", "label": "positive"}'


def _record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {number}: it is not JSON at column {error.colno}; {_EXPECTED}") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{path}, line {number}: it is nested too deep, or has too long a number") from None
    if not isinstance(record, dict):
        raise ValueError(f"{path}, line {number}: it is not an object; {_EXPECTED}")
    return record


def read_json_lines(path: Path, encoding: str | None) -> Table:
    # Files that were joined may each bring a byte order mark.
    lines = (line.strip(" \t\ufeff") for line in read_text(path, encoding, composes=False).split("\n"))
    records = [(number, _record(path, number, line)) for number, line in enumerate(lines, 1) if line]
    return table_of_records(path, "line", records)
