"""A user's table as batches for a pretrained model: half to rank its heads on, and half to score the result."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from ..._inspect.media import open_picture
from ..._inspect.pretrained import Pretrained
from ..._io.log import log
from ..._io.numbers import Numbers, is_number
from ..._io.table_files import read_table
from ..._io.tables import Row, Table, make_table, quoted
from ..._io.text import read_text
from ..._io.workbooks import SheetChoice
from ..._models.data.columns import choose_columns, expected_names
from ..._models.data.header import _MOST_TITLE_ROWS, LABEL_NAMES, column_name
from ..._models.data.labels import read_labels
from ..._models.data.spec import ArraySpec, DataSpec
from ..._models.data.text_lists import with_whole_texts
from ...transformers._prune.ranking import Batch, gives_scores

#: They bound the memory of a backward pass.
_MOST_TOKENS, _BATCH_TOKENS, _BATCH_PICTURES = 512, 1024, 4
_IGNORED_LABEL = -100
#: The usual names of two columns that a model reads together.
_PAIRS = (
    *((first, second) for first in ("query", "question") for second in ("passage", "context", "document")),
    *(("premise", "hypothesis"), ("sentence1", "sentence2"), ("text", "text_pair")),
)
_PICTURE_NAMES = ("file", "filename", "file_name", "path", "image_path", "picture", "img")


@dataclass(frozen=True)
class DataChoice:
    """The command's options."""

    path: Path
    columns: Sequence[str]
    label: str | None
    sheet: str | None
    encoding: str | None
    rows: int
    seed: int


class Samples(NamedTuple):
    ranked: list[Batch]
    scored: list[Batch]


def _takes_labels(model: Any) -> bool:
    """A single score that is no regression, such as a reranker's, has a loss that the config does not state."""
    kind = model.config.problem_type if gives_scores(model) else "none"
    if kind == "regression":
        return bool(model.config.num_labels == 1)
    return kind in (None, "single_label_classification") and model.config.num_labels > 1


def _is_language_model(model: Any) -> bool:
    return type(model) is transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)


class _Spec(DataSpec):
    """A pretrained model, as the choosers of columns and the reader of labels see one of ours."""

    def __init__(self, loaded: Pretrained, choice: DataChoice) -> None:
        config, takes_labels = loaded.config, _takes_labels(loaded.model)
        named = len(choice.columns) + bool(choice.label)
        is_pair = loaded.takes == "text" and (
            named == 2 + takes_labels or tuple(map(column_name, choice.columns)) in _PAIRS
        )
        if named > 1 + (loaded.takes == "text") + takes_labels:
            inputs = "a text or a pair of texts" if loaded.takes == "text" else "a picture's path"
            rest = ", and then its label" if takes_labels else f", since {loaded.name} is ranked without labels"
            raise ValueError(f"{named} columns are named; expected {inputs}{rest}")
        self.inputs = [ArraySpec(name, (None,), None) for name in (loaded.takes, "second")[: 1 + is_pair]]
        self.task = "whole" if takes_labels else "causal"  # The latter is the task that needs nothing but a text.
        self.units, self.output_shape = config.num_labels, (config.num_labels,)
        self.labels = ArraySpec("y", (), self.units)
        self.loss = "mean_squared_error" if config.problem_type == "regression" else "categorical_crossentropy"
        names = [config.id2label[index] for index in range(self.units)] if takes_labels else []
        # A class goes by its name or, unless the names are numbers themselves, by its index.
        self.classes = names if any(map(is_number, names)) else [*names, *map(str, range(len(names)))]
        self.network, self.columns, self.has_vocabulary, self.is_language_model = loaded.name, {}, True, False


def _with_usual_columns(loaded: Pretrained, choice: DataChoice, table: Table) -> DataChoice:
    """The choosers of columns know one text and its label. This names a pair of texts, or the pictures' paths."""
    if choice.columns or _is_language_model(loaded.model):
        return choice
    top = [table.header] if table.header else [row.cells for row in table.rows[:_MOST_TITLE_ROWS]]
    headers = (list(map(column_name, cells)) for cells in top)
    usual = _PAIRS if loaded.takes == "text" else [(name,) for name in _PICTURE_NAMES]
    inputs, names = next(((x, names) for names in headers for x in usual if set(x) <= set(names)), ((), []))
    if not inputs:
        return choice
    labels = [name for name in names if name in LABEL_NAMES] * (_takes_labels(loaded.model) and not choice.label)
    if len(labels) > 1:
        raise ValueError(f"{table.path} has the columns {', '.join(labels)}; name the label's with --label")
    columns = [*inputs, *labels]
    log.info("%s: the columns are taken as --columns %s", table.path, ",".join(columns))
    return replace(choice, columns=columns)


def _table(loaded: Pretrained, choice: DataChoice) -> Table:
    path, takes_labels = choice.path, _takes_labels(loaded.model)
    if path.suffix.lower() in (".txt", ".md") and not (takes_labels or choice.columns or choice.sheet):
        lines = read_text(path, choice.encoding).split("\n")
        table = make_table(path, "", [Row(number, [line.strip()]) for number, line in enumerate(lines, 1)])
        return replace(table, header=["text"], usual_columns=["text"])
    return read_table(path, SheetChoice(choice.sheet), choice.encoding)


def _read(loaded: Pretrained, choice: DataChoice) -> dict[tuple[str, ...], Any]:
    """Each distinct input, with its label or None. A repeated one could else be both ranked on and scored."""
    if choice.label and not _takes_labels(loaded.model):
        raise ValueError(f"--label is for a classifier with one label for each row, which {loaded.name} is not")
    table = _table(loaded, choice)
    choice = _with_usual_columns(loaded, choice, table)
    spec = _Spec(loaded, choice)
    table = with_whole_texts(table, spec, expected_names(spec, choice.columns, choice.label), choice.encoding)
    layout = choose_columns(table, spec, choice.columns, choice.label, False, True)
    columns, labelled = [layout.roles[slot.name][0] for slot in spec.inputs], layout.roles.get("y", [])
    table, labels = layout.table, None
    labelled = [column for column in labelled if any(table.column(column))]
    rows = [row for row in table.rows if all(row.cells[column] for column in columns + labelled)]
    if missing := len(table.rows) - len(rows):
        log.info("%s: rows with an empty input or label are left out, and it has %d", table.path, missing)
    for row in rows * (loaded.takes != "text"):
        picture = choice.path.parent / row.cells[columns[0]]
        if not os.path.isfile(picture):  # noqa: PTH113 - Path.is_file raises on a long text.
            raise table.error(row, f"{loaded.name} takes pictures, and there is no file {quoted(str(picture))}")
    if labelled and rows:
        table = replace(table, rows=rows)
        labels = read_labels(table, table.column(labelled[0]), Numbers(table, labelled), spec, may_learn=False)[0]
        labels = labels % spec.units if labels.ndim == 1 else labels.astype(np.float32)
    inputs = [tuple(row.cells[column] for column in columns) for row in rows]
    return dict.fromkeys(inputs) if labels is None else dict(zip(inputs, labels, strict=True))


def _encoded_texts(loaded: Pretrained, inputs: list[tuple[str, ...]]) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Batches of like length, each with its places in `inputs`."""
    tokenizer, is_language_model = loaded.tokenizer, _is_language_model(loaded.model)
    limit = min(loaded.most_tokens() or _MOST_TOKENS, _MOST_TOKENS)
    encoded = tokenizer(*map(list, zip(*inputs, strict=True)), truncation=True, max_length=limit)
    lengths = list(map(len, encoded.input_ids))
    if cut := lengths.count(limit):
        log.info("%d texts reach %d tokens, and are cut there", cut, limit)
    # A decoder's classifier finds its last token by the padding's id, so without one it takes a text at a time.
    padding = getattr(loaded.config, "pad_token_id", None)
    budget = 0 if padding is None and gives_scores(loaded.model) else _BATCH_TOKENS
    order = sorted((x for x in range(len(inputs)) if lengths[x] > is_language_model), key=lambda x: -lengths[x])
    while order:
        longest = lengths[order[0]]
        count = max(1, budget // longest)
        places, order = order[:count], order[count:]
        batch = {}
        for name, rows in ({"attention_mask": [[1] * length for length in lengths]} | dict(encoded)).items():
            filler = (padding or 0) if name == "input_ids" else 0
            batch[name] = torch.tensor([rows[x] + [filler] * (longest - lengths[x]) for x in places])
        if is_language_model:
            batch["labels"] = batch["input_ids"].where(batch["attention_mask"] != 0, _IGNORED_LABEL)
        yield places, batch


def _encoded_pictures(
    loaded: Pretrained, inputs: list[tuple[str, ...]], folder: Path
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    processor = loaded._load(transformers.AutoImageProcessor)
    for first in range(0, len(inputs), _BATCH_PICTURES):
        pictures = [open_picture(folder / name) for (name,) in inputs[first : first + _BATCH_PICTURES]]
        yield list(range(first, first + len(pictures))), dict(processor(pictures, return_tensors="pt"))


def read_samples(loaded: Pretrained, choice: DataChoice) -> Samples:
    labels = _read(loaded, choice)
    distinct = list(labels)
    drawn = [distinct[x] for x in np.random.default_rng(choice.seed).permutation(len(distinct))[: choice.rows]]

    def batches(inputs: list[tuple[str, ...]]) -> Iterator[Batch]:
        is_text = loaded.takes == "text"
        encoded = _encoded_texts(loaded, inputs) if is_text else _encoded_pictures(loaded, inputs, choice.path.parent)
        for places, batch in encoded:
            own = [labels[inputs[x]] for x in places]
            yield batch if own[0] is None else batch | {"labels": torch.from_numpy(np.array(own))}

    halves = [list(batches(half)) for half in (drawn[::2], drawn[1::2]) if half]
    if len(halves) < 2 or not all(halves):
        raise ValueError(
            f"{choice.path} has too few distinct rows: some must rank the heads, and others score the result"
        )
    return Samples(*halves)
