"""Figures for each head, as rows."""

import csv
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.files import StrPath, write_text


class HeadTable(list[dict[str, Any]]):
    """A list with a dict for each head: its `layer`, its `head`, the layer's `name`, and figures."""

    def grid(self, column: str) -> NDArray[Any]:
        """One figure as `[layers, heads]`, with NaN where a layer has fewer heads."""
        if column not in self._numeric_columns():
            raise ValueError(f"column is {column!r}; expected one of {', '.join(self._numeric_columns())}")
        grid = np.full([max(row[axis] for row in self) + 1 for axis in ("layer", "head")], np.nan)
        for row in self:
            grid[row["layer"], row["head"]] = row[column]
        return grid

    def _numeric_columns(self) -> list[str]:
        return [name for row in self[:1] for name, value in row.items() if isinstance(value, float)]

    def to_csv(self, path: StrPath) -> None:
        """Every column that is one number for a head."""
        text = io.StringIO()
        writer = csv.DictWriter(
            text, ["layer", "head", "name", *self._numeric_columns()], extrasaction="ignore", lineterminator="\n"
        )
        writer.writeheader()
        # A spreadsheet would run a name that begins like a formula.
        writer.writerows(row | {"name": "'" * row["name"].startswith(tuple("=+-@\t\r")) + row["name"]} for row in self)
        write_text(Path(path), text.getvalue())


def head_rows(layer: int, name: str, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """From arrays that have an entry for each head."""
    return [
        {"layer": layer, "head": head, "name": name}
        | {column: x if np.ndim(x) else float(x) for column, x in zip(columns, values, strict=True)}
        for head, values in enumerate(zip(*columns.values(), strict=True))
    ]


def for_json(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, np.ndarray):
        return [for_json(round(x, 5)) for x in value.tolist()]
    if isinstance(value, (dict, list)):
        return {k: for_json(x) for k, x in value.items()} if isinstance(value, dict) else list(map(for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
