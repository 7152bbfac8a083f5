"""headwise.Model: a .neural network and its weights."""

import copy
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine import hooks
from .._engine.scalars import as_flag, as_integer, bounded_integer
from .._io.files import StrPath, check_writable, warn_if_misnamed
from .._io.log import log
from .._io.text import normalized
from .checkpoints import changed_epochs, check_no_run_is_lost, is_saved_model, run_begun_by


class Step(NamedTuple):
    """A step that has just ended. Epochs count through the model's whole life, and steps through one epoch."""

    epoch: int
    epochs: int
    step: int
    steps: int
    loss: float


def checked_seed(seed: Any) -> int:
    return bounded_integer("seed", seed, 0, 2**63 - 1)


def _epoch_of(stored: dict[str, Any]) -> dict[str, Any]:
    validation = stored["validation"] or {}
    names = ("loss", "accuracy")
    return {name: stored["training"][name] for name in names} | {
        f"validation_{name}": validation.get(name) for name in names
    }


def checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text is a {type(text).__name__}; expected a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        # Python puts such a character for each byte of an argument that it cannot read.
        raise ValueError(f"the text is not valid Unicode at character {error.start + 1}; give it as UTF-8") from None
    return normalized(text)


def _paths_among(*values: Any) -> list[Path]:
    """They stay right when the working folder changes."""
    return [Path(os.path.realpath(value)) for value in values if isinstance(value, (str, os.PathLike))]


def check_model_path(path: Path, inputs: Sequence[Path]) -> None:
    check_writable(path, *inputs)
    warn_if_misnamed(path, "a safetensors file", "`headwise export` writes a model for PyTorch, Keras or ONNX")


class Model:
    """A network in the .neural language, trained and run in C++.

    `source` is the text of a network, or the path of a .neural file or of a saved model. `network` picks one of
    several, and `seed` draws the weights, the order of the samples and the dropout.

    `data` is a path (.npz, .npy, .csv, .tsv, .xlsx, .jsonl, CoNLL or plain text), a data frame, a mapping of arrays or
    columns by name, a pair `(x, y)`, or `x` alone. `x` and `y` are arrays, or lists or columns of strings.
    Of a table, `columns` names the inputs and then the label, `label` the label alone, and `sheet` the sheet.
    `encoding` is that of a text file that is not Unicode, such as "cp1252".
    """

    def __init__(self, source: StrPath, *, network: str | None = None, seed: int = 0) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise TypeError(f"source is a {type(source).__name__}; expected a network's text, or a path")
        #: The network's text and the data that it was trained on, as files. Nothing that it writes replaces them.
        self._inputs: list[Path] = []
        #: The saved model that it came from, which only a saved model may replace.
        self._saved_as: Path | None = None
        if isinstance(source, str) and ("{" in source or "\n" in source):
            self._core = _core.Model.parse(source.encode(errors="replace").decode(), network or "", checked_seed(seed))
        else:
            self._core = _core.Model.load(Path(source), network or "", checked_seed(seed))
            (file,) = _paths_among(source)
            self._inputs, self._saved_as = ([], file) if is_saved_model(file) else ([file], None)
        for message in self._core.describe()["messages"]:
            log.log(
                logging.INFO if ": note: " in message else logging.WARNING, "%s", message, extra={"is_diagnostic": True}
            )

    @classmethod
    def load(cls, path: StrPath, *, network: str | None = None, seed: int = 0) -> "Model":
        """Reads a saved model, or a .neural file."""
        return cls(Path(path), network=network, seed=seed)

    def __repr__(self) -> str:
        return "<headwise.Model {network}: {parameters:,} parameters>".format(**self.summary())

    def _files(self) -> list[Path | None]:
        """All that it was made from."""
        return [*self._inputs, self._saved_as]

    def _core_for(self, given: str | dict[str, NDArray[Any]]) -> _core.Model:
        """What runs: under `capture`, a copy that is recorded and may have heads changed."""
        observer = hooks.observer.get()
        return self._core if observer is None else observer.record_model(self._core, given)

    def _labelled(self, data: Any, y: Any, *how: Any) -> dict[str, NDArray[Any]]:
        """The inputs and the labels. `how` is the columns, the label, the sheet and the encoding."""
        from .data import Reader

        return Reader(self._core, False, None, *how).open(data if y is None else (data, y)).scored()

    def summary(self) -> dict[str, Any]:
        """What `headwise summary --json` prints."""
        return self._core.summary() | {"messages": self._core.describe()["messages"]}

    @property
    def source(self) -> str:
        return str(self._core.describe()["source"])

    @property
    def classes(self) -> list[str]:
        """The classes' names, if it was trained on labels that have any."""
        return list(self._core.language()["classes"])

    @property
    def history(self) -> list[dict[str, Any]]:
        """For each epoch so far: `loss`, `accuracy`, `validation_loss` and `validation_accuracy`, or None."""
        return [_epoch_of(epoch) for epoch in self._core.describe()["history"]["epochs"]]

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """Copies of the weights, by name. A matrix is [inputs, outputs]."""
        return self._core.weights()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets those that are given or, if one is wrong, none."""
        from .data.arrays import numeric

        arrays = {name: numeric(name, value) for name, value in weights.items()}
        self._core.set_weights({name: x if x.dtype.kind == "f" else x.astype("float64") for name, x in arrays.items()})

    def train(
        self,
        data: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        validation: Any = None,
        checkpoint: StrPath | None = None,
        resume: bool = False,
        shuffle: bool = True,
        tokens: str | None = None,
        columns: Sequence[str] = (),
        on_step: Callable[[Step], object] | None = None,
        on_epoch: Callable[[dict[str, Any]], object] | None = None,
        label: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        force: bool = False,
    ) -> list[dict[str, Any]]:
        """Trains for `epochs` more, or the network's own number, and returns the history.

        The model is saved to `checkpoint` after each epoch. `resume` finishes the last run instead of beginning a new
        one: the model's own or, if it is untrained, the one in `checkpoint`. Only `force` replaces a `checkpoint` that
        holds another run which is unfinished or was to be resumed. `validation` takes the place of the network's
        validation_split. `tokens` is "words" or "characters". If it fails before its first step,
        the model is as it was.
        """
        from .data import Reader

        if (observer := hooks.observer.get()) and observer.changes_heads():
            raise ValueError("a model cannot be trained with heads silenced or replaced; prune them instead")
        path = None if checkpoint is None else Path(checkpoint)
        inputs = list(dict.fromkeys([*self._inputs, *_paths_among(data, validation)]))
        count = None if epochs is None else bounded_integer("epochs", epochs, 1, 2**24)
        before = core = self._core
        if path is not None:
            check_model_path(path, inputs)
            if resume and (saved := run_begun_by(core, path)):
                core, count = saved, count or changed_epochs(core, saved)
            if not as_flag("force", force):
                check_no_run_is_lost(path, core, bool(resume))
        self._core, self._inputs = core, inputs
        language, steps = core.language(), self._core.describe()["steps"]
        try:
            reader = Reader(core, True, tokens, columns, label, sheet, encoding)
            core.train(
                reader.read(data if y is None else (data, y)),
                checked_text(Path(data).name.encode(errors="replace").decode())
                if isinstance(data, (str, os.PathLike))
                else "",
                None if validation is None else reader.for_validation(validation).read(validation),
                count,
                bool(resume),
                path,
                bool(shuffle),
                None if on_step is None else lambda *values: on_step(Step(*values)),
                None if on_epoch is None else lambda epoch: on_epoch(_epoch_of(epoch)),
            )
        except BaseException:
            # Reading has taught it a vocabulary, classes and columns, on which no weight depends yet.
            if self._core.describe()["steps"] == steps:
                core.set_language(json.dumps(language))
                self._core = before
            raise
        return self.history

    def predict(
        self, data: Any, *, columns: Sequence[str] = (), sheet: str | None = None, encoding: str | None = None
    ) -> NDArray[Any]:
        """The network's output for every sample, with dropout off. A table's blank row of numbers gets NaN.

        An encoder-decoder that is given sources alone returns their translations, as an array of strings.
        """
        from .data import Reader
        from .data.spec import DataSpec
        from .data.translation import TranslationSource
        from .predictions import with_blank_rows

        source = Reader(self._core, False, columns=columns, sheet=sheet, encoding=encoding).open(data)
        if isinstance(source, TranslationSource) and not source.has_labels and hooks.observer.get() is None:
            return np.insert(np.array(source.translate().texts, dtype=object), source.table.blank_places(), "")
        arrays = source.inputs()
        output = self._core_for(arrays).predict(arrays, None)
        return output if source.rows is None else with_blank_rows(output, DataSpec(self._core), source.rows)

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        *,
        columns: Sequence[str] = (),
        label: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> dict[str, float | None]:
        """The mean `loss` and `accuracy`. The mean squared error has no accuracy."""
        arrays = self._labelled(data, y, columns, label, sheet, encoding)
        return dict(zip(("loss", "accuracy"), self._core_for(arrays).evaluate(arrays, None), strict=True))

    def predict_text(self, text: str) -> NDArray[Any]:
        """The output for one text, without a batch axis. A model with no vocabulary reads token ids."""
        text = checked_text(text)
        return self._core_for(text).predict_text(text)

    def generate(
        self,
        text: str,
        *,
        max_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """What a causal model adds to `text`, or what an encoder-decoder makes of it.

        `max_tokens` is at most 1,000,000. `on_text` gets each piece.
        """
        count = bounded_integer("max_tokens", max_tokens, 0, _core.MAX_GENERATED_TOKENS)
        text = checked_text(text)
        if (observer := hooks.observer.get()) and observer.changes_heads(by_replacing=True):
            raise ValueError("a headwise.Model cannot generate with heads replaced; use predict_text, or silence them")
        return self._core_for(text).generate(text, count, float(temperature), checked_seed(seed), on_text)

    def prune(
        self,
        data: Any,
        y: Any = None,
        *,
        keep: int,
        columns: Sequence[str] = (),
        label: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> "Model":
        """A smaller model with the `keep` heads that the loss on `data` is most sensitive to."""
        arrays = self._labelled(data, y, columns, label, sheet, encoding)
        smaller = copy.copy(self)
        smaller._core = self._core.prune(arrays, as_integer("keep", keep), None)[0]
        smaller._inputs = [*self._inputs, *_paths_among(data)]
        return smaller

    def save(self, path: StrPath) -> None:
        """Writes one safetensors file, atomically. It replaces neither the model's .neural file nor its data."""
        check_model_path(Path(path), self._inputs)
        self._core.save(Path(path))

    def export(self, path: StrPath, *, to: str, force: bool = False) -> list[Path]:
        """Writes the model for "torch", "keras" or "onnx", and returns the files.

        Of the files whose names it chooses, it replaces only its own unchanged ones, unless `force` is given.
        """
        from .export import export

        return export(self._core, Path(path), to, self._files(), as_flag("force", force))
