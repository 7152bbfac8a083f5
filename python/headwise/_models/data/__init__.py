"""Turns users' files and arrays into the arrays that a model needs. The C++ library checks their values."""

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import _core
from ..._io import json_lines
from ..._io.log import log
from ..._io.table_files import read_table
from ..._io.tables import Table
from ..._io.text import check_encoding, read_text
from ..._io.workbooks import SheetChoice, is_workbook
from .arrays import Arrays, is_numpy_file, numeric, read_numpy_file, select
from .columns import choose_columns, expected_names, names_to_remember
from .conll import is_named_conll, read_conll, what_is_taken
from .frames import as_table, holds_objects, table_of_columns
from .header import TAG_NAMES, column_name
from .sources import ArraySource, Source, TableSource, encode, remember, with_next_tokens
from .spec import DataSpec
from .tagging import TaggingSource
from .text_lists import with_whole_texts
from .translation import TranslationSource


def _is_matrix(y: Any) -> bool:
    return y is not None and not holds_objects(y) and np.shape(y)[1:] > (1,)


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
        """`data` is a path, a frame, a mapping of arrays or columns, a pair of x and y, or the first input alone."""
        spec = DataSpec(self.model)
        if isinstance(data, (str, os.PathLike)):
            path = Path(data)
            if isinstance(data, str) and not path.suffix[1:].isalnum() and not os.path.lexists(data):
                raise FileNotFoundError(errno.ENOENT, "No such file. A string is a path, so put a text in a list", data)
            if not is_numpy_file(path):
                return self._open_file(path, spec)
            data = read_numpy_file(path, spec.names)
        else:
            is_pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], str)
            x, y = data if is_pair else (data, None)
            if source := self._open_in_memory(x, y, spec):
                return source
            data = {"x": x, "y": y} if is_pair else x if isinstance(x, Mapping) else {"x": x}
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
            log.warning("%s does not read the data's %s", spec.network, ", ".join(map(str, unused)))
        arrays = {name: numeric(name, data[key]) for name, key in keys.items()}
        return ArraySource(with_next_tokens(arrays, spec, self.training))

    def _open_in_memory(self, x: Any, y: Any, spec: DataSpec) -> Source | None:
        """None if it is arrays of numbers."""
        if spec.task == "whole" and holds_objects(x) and _is_matrix(y):
            # One-hot rows, or several labels or numbers for a text, have no form in a table.
            texts = table_of_columns({"x": x}).with_blanks_as_rows().column(0)
            return ArraySource(encode(self.model, spec, texts, [], self.training, self.tokens) | {"y": numeric("y", y)})
        table = as_table(x, y, spec, bool(self.columns or self.label))
        if table is None:
            return None
        if table.usual_columns:
            return replace(self, columns=table.usual_columns, label=None)._open_table(table, spec)
        return (self if y is None else replace(self, label=(table.header or [])[-1]))._open_table(table, spec)

    def _open_file(self, path: Path, spec: DataSpec) -> Source:
        suffix = path.suffix.lower()
        is_never_conll = suffix in (".csv", ".json", *json_lines.SUFFIXES) or is_workbook(path)
        may_be_text = spec.has_vocabulary or not spec.is_trained
        expects_conll = spec.task == "each_token" or (spec.may_tag and is_named_conll(path))
        may_be_conll = expects_conll and may_be_text and not is_never_conll
        if may_be_conll and (table := read_conll(path, spec, self.training, self.encoding)):
            columns = self.columns or table.usual_columns[: 1 if self.label else None]
            if not (self.columns or self.label):
                log.info("%s is read as CoNLL: %s", path, what_is_taken(table))
            return replace(self, columns=columns)._open_table(table, spec)
        is_table = suffix in (".csv", ".tsv", ".tab", *json_lines.SUFFIXES) or is_workbook(path)
        if spec.task == "causal" and not is_table and may_be_text:
            text = read_text(path, self.encoding)
            return ArraySource(encode(self.model, spec, [text], [], self.training, self.tokens))
        return self._open_table(read_table(path, SheetChoice(self.sheet), self.encoding), spec)

    def _names_tags(self, table: Table) -> bool:
        header = table.header or table.rows[0].cells
        return (
            bool(self.label)
            or len(self.columns or ()) == 2
            or any("tag" in name and name in TAG_NAMES for name in map(column_name, header))
        )

    def _open_table(self, table: Table, spec: DataSpec) -> Source:
        if spec.may_tag and not spec.is_trained and self._names_tags(table):
            spec.task = "each_token"
        if spec.task == "causal" or (spec.has_vocabulary and not self.training):
            table = with_whole_texts(table, spec, expected_names(spec, self.columns or (), self.label), self.encoding)
        layout = choose_columns(table, spec, self.columns or (), self.label, self.training, self.tokens is not None)
        if self.training and not spec.columns:
            remember(self.model, columns=names_to_remember(layout, spec))
        arguments = self.model, spec, layout, self.training, self.tokens
        if layout.is_text and spec.task == "each_token":
            return TaggingSource(*arguments)
        if layout.is_text and spec.task == "encoder_decoder":
            return TranslationSource(*arguments)
        return TableSource(*arguments)
