"""Turns users' files and arrays into the arrays that a model needs. The C++ library checks their values."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ... import _core
from ..._io.table_files import read_table
from ..._io.text import check_encoding, read_text
from ..._io.workbooks import SheetChoice, is_workbook
from .arrays import Arrays, is_numpy_file, numeric, read_numpy_file, select
from .columns import choose_columns, expected_names, names_to_remember
from .sources import ArraySource, Source, TableSource, encode, remember, with_next_tokens
from .spec import DataSpec
from .text_lists import with_whole_texts

_log = logging.getLogger("headwise")


@dataclass(frozen=True)
class Reader:
    model: _core.Model
    #: Whether the labels are required, and a new model may learn a vocabulary, classes and columns.
    training: bool
    #: "words" or "characters", for a vocabulary that is learned.
    tokens: str | None = None
    #: The columns of a table to use, in the order of the model's arrays.
    columns: Sequence[str] = ()
    label: str | None = None
    sheet: str | None = None
    #: Of a text file that is not Unicode.
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.tokens not in (None, "words", "characters"):
            raise ValueError(f"tokens is {self.tokens!r}; expected 'words' or 'characters'")
        if self.columns and (isinstance(self.columns, str) or not all(isinstance(x, str) for x in self.columns)):
            raise TypeError(f"columns is {self.columns!r}; expected a list of names")
        for name, value in (("label", self.label), ("sheet", self.sheet)):
            if not isinstance(value, str | None):
                raise TypeError(f"{name} is {value!r}; expected a name")

    def for_validation(self, data: Any) -> "Reader":
        has_sheets = isinstance(data, (str, os.PathLike)) and is_workbook(Path(data))
        return self if has_sheets else replace(self, sheet=None)

    def read(self, data: Any) -> Arrays:
        """With y, if it has labels."""
        source = self.open(data)
        return source.scored() if source.has_labels else source.inputs()

    def open(self, data: Any) -> Source:
        """`data` is a path, a mapping of arrays, a pair of x and y, or the first input alone."""
        spec = DataSpec(self.model)
        if isinstance(data, (str, os.PathLike)):
            path = Path(data)
            if not is_numpy_file(path):
                return self._open_file(path, spec)
            data = read_numpy_file(path, spec.names)
        elif isinstance(data, tuple) and len(data) == 2:
            data = {"x": data[0], "y": data[1]}
        elif not isinstance(data, Mapping):
            data = {"x": data}
        keys, unused = select(data, spec.names)
        missing = [
            name
            for name in spec.names[: None if self.training and not spec.is_language_model else -1]
            if name not in keys
        ]
        if missing:
            raise ValueError(
                f"the data has no array {missing[0]}; it has {', '.join(map(str, data)) or 'none'}, "
                f"and {spec.network} needs {', '.join(spec.names[: None if self.training else -1])}"
            )
        if unused:
            _log.warning("%s does not read the data's %s", spec.network, ", ".join(map(str, unused)))
        arrays = {name: numeric(name, data[key]) for name, key in keys.items()}
        return ArraySource(with_next_tokens(arrays, spec, self.training))

    def _open_file(self, path: Path, spec: DataSpec) -> Source:
        is_table = path.suffix.lower() in (".csv", ".tsv", ".tab") or is_workbook(path)
        if spec.task == "causal" and not is_table and (spec.has_vocabulary or not spec.is_trained):
            text = read_text(path, self.encoding)
            return ArraySource(encode(self.model, spec, [text], [], self.training, self.tokens))
        table = read_table(path, SheetChoice(self.sheet), self.encoding)
        if spec.task == "causal" or (spec.has_vocabulary and len(spec.inputs) == 1 and not self.training):
            table = with_whole_texts(table, spec, expected_names(spec, self.columns or (), self.label), self.encoding)
        layout = choose_columns(table, spec, self.columns or (), self.label, self.training, self.tokens is not None)
        if self.training and not spec.columns:
            remember(self.model, columns=names_to_remember(layout, spec))
        return TableSource(self.model, spec, layout, self.training, self.tokens)
