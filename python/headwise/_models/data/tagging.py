"""A tagger's text: a table with a sentence or a word in each row, with or without tags."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ... import _core
from ..._io.log import log
from ..._io.numbers import Numbers
from ..._io.tables import Row, Table
from .arrays import Arrays
from .header import first_named
from .labels import read_classes
from .layout import Layout
from .sources import encode, remember_classes
from .spec import DataSpec
from .words import split_tags, split_words

_POSITIONS_AT_ONCE = 1 << 16
_SENTENCE_NAMES = ("sentence_id", "sent_id", "sentence_#", "sentence_idx", "sentence_number", "sentence")


class _Entry(NamedTuple):
    row: Row
    words: list[str]
    tags: list[str]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _sentence_starts(layout: Layout, entries: list[_Entry], training: bool) -> list[int] | None:
    """Of a table with a word in each row, the rows that begin sentences. None if each row is a sentence."""
    table = layout.table
    others = [column for column in range(len(layout.names)) if [column] not in layout.roles.values()]
    numbered = first_named(_SENTENCE_NAMES, layout.names, others)
    if max(len(entry.words) for entry in entries) != 1 or (table.usual_columns and not numbered):
        return None
    if numbered:
        # Some files number only a sentence's first word.
        named = [(index, name) for index, name in enumerate(table.column(numbered[0])) if name or index == 0]
        return [0, *(index for (_, last), (index, name) in itertools.pairwise(named) if name != last)]
    gaps = [index for index, (a, b) in enumerate(itertools.pairwise(table.rows), 1) if b.number > a.number + 1]
    if not gaps and training and len(entries) > 1:
        raise ValueError(
            f"{table.path} has one word in each row, and nothing shows where a sentence ends; "
            "put an empty row after each, or number them in a column sentence_id"
        )
    return [0, *gaps] if gaps else None


class TaggingSource:
    def __init__(self, model: _core.Model, spec: DataSpec, layout: Layout, training: bool, tokens: str | None) -> None:
        if tokens == "characters":
            raise ValueError(f"--tokens is characters, but {spec.network} tags words; put spaces between characters")
        self._model, self._spec, self._training = model, spec, training
        table, (words,), tags = layout.table, layout.roles[spec.names[0]], layout.roles.get("y")
        self._entries = [
            _Entry(row, split_words(row.cells[words]), split_tags(row.cells[tags[0]]) if tags else [])
            for row in table.rows
        ]
        self.has_labels = training or any(entry.tags for entry in self._entries)
        starts = _sentence_starts(layout, self._entries, training)
        bounds = itertools.pairwise([*(starts or range(len(table.rows))), len(table.rows)])
        self._sentences = [self._entries[start:end] for start, end in bounds]
        #: What the tags are written beside.
        self.table = table if starts is None else replace(table, blanks=sorted(table.skipped))
        self.rows: Table | None = table if starts is None else None
        for sentence in self._sentences:
            is_tagged = training or any(entry.tags for entry in sentence)
            for entry in sentence:
                if is_tagged and len(entry.words) != len(entry.tags):
                    counts = f"it has {_count(len(entry.words), 'word')} and {_count(len(entry.tags), 'tag')}"
                    raise table.error(entry.row, counts + self._advice(entry))

    def _advice(self, entry: _Entry) -> str:
        if len(entry.words) < len(entry.tags) and self.table.row_word == "index":
            return "; if pandas took a word such as NA or null for a missing value, read it with keep_default_na=False"
        has_a_label_for_each_text = all(len(each.tags) <= 1 for each in self._entries) and 2 * sum(
            len(each.words) > 1 for each in self._entries
        ) > len(self._entries)
        if entry.words and entry.tags and has_a_label_for_each_text and not self._spec.is_trained:
            return "; for one label a text, put GlobalAveragePooling1D() before the Output"
        return ""

    def _pieces(self, sentences: Sequence[list[_Entry]]) -> Iterator[list[str]]:
        """A sentence that is longer than the network's input is divided, so that each of its words gets a tag."""
        most = self._spec.text_lengths[0][1]
        for sentence in sentences:
            words = [word for entry in sentence for word in entry.words]
            yield from (words[start : start + most] for start in range(0, len(words), most))

    def _encoded(self, pieces: Sequence[list[str]]) -> Arrays:
        return encode(self._model, self._spec, list(map(" ".join, pieces)), [], self._training, "spaced_words")

    def tag(self, progress: Callable[[int, int], object]) -> list[str]:
        """Each row's tags."""
        spec = self._spec
        names = np.array([*spec.classes, *map(str, range(len(spec.classes), max(spec.units, 2)))], dtype=object)
        pieces = list(self._pieces(self._sentences))
        # The output has a row for each position of padding too, so pieces of like length run together.
        order = sorted(range(len(pieces)), key=lambda index: -len(pieces[index]))
        found: list[Any] = [None] * len(pieces)
        done = 0
        while done < len(order):
            length = max(len(pieces[order[done]]), spec.text_lengths[0][0])
            group = order[done : done + max(_POSITIONS_AT_ONCE // length, 1)]
            arrays = self._model.encode_texts([" ".join(pieces[index]) for index in group], [], False, None)[0]
            output = self._model.predict(arrays, None)
            classes = output.argmax(-1) if spec.units > 1 else output[..., 0] > (0 if spec.gives_logits else 0.5)
            for index, own in zip(group, classes if spec.batch_first else classes.T, strict=True):
                found[index] = names[own[: len(pieces[index])].astype(int)].tolist()
            done += len(group)
            progress(done, len(order))
        tags = itertools.chain.from_iterable(found)
        return [" ".join(itertools.islice(tags, len(entry.words))) for entry in self._entries]

    def inputs(self) -> Arrays:
        """A sample for each sentence."""
        return self._encoded([[word for entry in sentence for word in entry.words] for sentence in self._sentences])

    def scored(self) -> Arrays:
        spec, table = self._spec, self.table
        sentences = [sentence for sentence in self._sentences if any(entry.tags for entry in sentence)]
        if not sentences:
            raise ValueError(f"{table.path} has no tags; name their column with --label")
        if spec.loss == "mean_squared_error":
            raise ValueError(f"{table.path} has tags, which need a cross-entropy; end {spec.network} with an Output")
        if missing := len(self._sentences) - len(sentences):
            log.info("%s: sentences with no tags are not scored, and it has %d", table.path, missing)
        entries = list(itertools.chain.from_iterable(sentences))
        by_tags = replace(table, rows=[entry.row for entry in entries for _ in entry.tags])
        tags = [tag for entry in entries for tag in entry.tags]
        y, classes = read_classes(by_tags, tags, Numbers(table, []), spec, self._training and not spec.is_trained)
        pieces = list(self._pieces(sentences))
        arrays = self._encoded(pieces)
        length, lengths = arrays[spec.names[0]].shape[1], np.array(list(map(len, pieces)))
        if spec.names[0] not in spec.masked and lengths.min() < length:
            raise ValueError(
                f"{table.path} has sentences of fewer than {length} words, whose padding would count as a tag; "
                "set mask_zero=true in the Embedding"
            )
        remember_classes(self._model, spec, classes)
        return arrays | {"y": self._padded(y, lengths, length)}

    def _padded(self, y: Any, lengths: Any, length: int) -> Any:
        if self._spec.labels.ids is not None:
            return _core.Texts(y.tolist(), [0, *lengths.cumsum().tolist()], length)
        padded = np.zeros((len(lengths), length, self._spec.units), np.float32)
        padded[np.arange(length) < lengths[:, None]] = y.reshape(len(y), -1)
        return padded if self._spec.batch_first else padded.swapaxes(0, 1)
