"""Data that has been opened: arrays, or a table whose columns are chosen."""

import json
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ... import _core
from ..._io.log import log
from ..._io.numbers import Numbers
from ..._io.tables import Table
from . import number_tables
from .arrays import Arrays
from .labels import read_labels
from .layout import Layout
from .spec import DataSpec


class Source(Protocol):
    has_labels: bool

    @property
    def rows(self) -> Table | None:
        """The table whose `rows` the `inputs` stand for, one for one. Its `blanks` have no sample."""

    def inputs(self) -> Arrays:
        """Of every sample."""

    def scored(self) -> Arrays:
        """With y, of the samples that have it."""


class ArraySource:
    rows: Table | None = None

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self.has_labels = arrays, "y" in arrays

    def inputs(self) -> Arrays:
        return self._arrays

    scored = inputs


def remember(model: _core.Model, **fields: Any) -> None:
    model.set_language(json.dumps(model.language() | fields))


def remember_classes(model: _core.Model, spec: DataSpec, classes: list[str]) -> None:
    if classes and not spec.classes:
        remember(model, classes=classes)
        log.info("the classes are %s", ", ".join(classes[:20]) + ", …" * (len(classes) > 20))
        if spec.task == "whole" and len(classes) < spec.units:
            log.info("the network has %d outputs, and %d would do: the others have no name", spec.units, len(classes))


def with_next_tokens(arrays: Arrays, spec: DataSpec, training: bool) -> Arrays:
    """A language model's labels are its own tokens, one place on."""
    slot, axis = spec.inputs[0], int(spec.batch_first)
    tokens = arrays[slot.name]
    if not spec.is_language_model or "y" in arrays or tokens.ndim != 2:
        return arrays
    if slot.shape[0] == tokens.shape[axis] - 1 or (slot.shape[0] is None and training):
        x, y = np.delete(tokens, -1, axis), np.delete(tokens, 0, axis)
        return {slot.name: np.where(y == 0, 0, x) if slot.name in spec.masked else x, "y": y}
    if training:
        raise ValueError(
            f"the data has no array y; give it, or give {slot.name} one more token to shift the labels from"
        )
    return arrays


def encode(
    model: _core.Model,
    spec: DataSpec,
    texts: list[str],
    targets: list[str],
    training: bool,
    tokens: str | None,
    in_windows: bool = True,
) -> Arrays:
    """With `in_windows`, a causal model's texts are joined and cut anew, which gives them labels."""
    arrays, truncated, count, unknown = model.encode_texts(texts, targets, training, tokens, in_windows)
    if not spec.has_vocabulary:
        vocabulary = model.language()["source"]
        log.info(
            "the vocabulary has %d ids, for %s", len(vocabulary["tokens"]), vocabulary["unit"].removeprefix("spaced_")
        )
    if truncated:
        log.warning("%d texts are longer than the network's input, and were cut", truncated)
    if unknown:
        log.info("%d of %d tokens are not in the vocabulary", unknown, count)
    samples, length = arrays[spec.names[0]].shape
    if training and spec.inputs[0].size is None and spec.names[0] not in spec.masked and samples * length > 10 * count:
        log.warning("every text is padded to the longest, of %d tokens; mask_zero=true would skip that work", length)
    return dict(arrays)


class TableSource:
    def __init__(self, model: _core.Model, spec: DataSpec, layout: Layout, training: bool, tokens: str | None) -> None:
        self._model, self._spec, self._layout, self._training, self._tokens = model, spec, layout, training, tokens
        table, labels = layout.table, layout.roles.get("y", [])
        reads_nothing = layout.is_text or set(spec.names[:-1]) <= spec.masked
        has_blanks = table.blanks and not training and reads_nothing and len(spec.inputs) == 1 and spec.task != "causal"
        self._all = table.with_blanks_as_rows() if has_blanks else table
        self._labelled = table
        if labels and not training and not layout.label_ends_row:
            self._labelled = replace(table, rows=[row for row in table.rows if any(row.cells[i] for i in labels)])
        # A causal model predicts for each row's text, and is scored as it was trained, on the texts joined.
        self._is_joined_to_score = layout.is_text and spec.task == "causal" and not training
        self._all_inputs = self._read_inputs(self._all)
        self.has_labels = self._is_joined_to_score or "y" in self._all_inputs or bool(labels and self._labelled.rows)
        self.rows: Table | None = self._all

    def inputs(self) -> Arrays:
        return self._in_layout(self._all_inputs)

    def scored(self) -> Arrays:
        layout, spec, table = self._layout, self._spec, self._labelled
        if not self.has_labels:
            raise ValueError(f"{table.path} has no labels; name their column with --label")
        if self._is_joined_to_score:
            return encode(self._model, spec, table.column(layout.roles[spec.names[0]][0]), [], False, self._tokens)
        if "y" in self._all_inputs:
            return self.inputs()
        if missing := len(layout.table.rows) - len(table.rows):
            log.info("%s: rows with no label are not scored, and it has %d", table.path, missing)
        inputs = self._all_inputs if len(table.rows) == len(self._all.rows) else self._read_inputs(table)
        may_learn = self._training and not spec.is_trained
        if layout.is_text:
            columns = layout.roles["y"]
            y, classes = read_labels(table, table.column(columns[0]), Numbers(table, columns), spec, may_learn)
        else:
            y, classes = number_tables.read_targets(layout, table, inputs, spec, may_learn)
        remember_classes(self._model, spec, classes)
        return self._in_layout(inputs | {"y": y})

    def _read_inputs(self, table: Table) -> Arrays:
        layout, spec = self._layout, self._spec
        if not layout.is_text:
            arrays = number_tables.read_inputs(layout, table, spec)
            if "y" in layout.roles:
                return arrays
            return self._in_layout(with_next_tokens(self._in_layout(arrays), spec, self._training))
        texts = table.column(layout.roles[spec.names[0]][0])
        return encode(self._model, spec, texts, [], self._training, self._tokens, self._training)

    def _in_layout(self, arrays: Arrays) -> Arrays:
        """Swaps the batch and the length where the network has the length first. Texts need no such thing."""
        spec = self._spec
        sequences = {slot.name for slot in spec.inputs if slot.ids is not None or len(slot.shape) > 1}
        sequences |= {"y"} if len(spec.output_shape) > 1 else set()
        swapped = set() if spec.batch_first or self._layout.is_text else sequences
        return {name: array.swapaxes(0, 1) if name in swapped else array for name, array in arrays.items()}
