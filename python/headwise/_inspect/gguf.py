"""Runs a GGUF model in llama.cpp for the commands, and gives its attention as a capture."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .._io.log import log
from ..llama_cpp._model import GgufModel, open_gguf
from ..llama_cpp._trace import Trace
from .capture import Capture
from .interventions import Interventions
from .recorder import Recorder
from .records import AttentionRecord
from .roles import copy_length, repeated_tokens, role_scores
from .table import HeadTable
from .tokens import labels_of_bytes

#: Gets the tokens that have run, and their total.
Progress = Callable[[int, int], object]


def _records(model: GgufModel, path: Path, texts: Sequence[Sequence[int]], advance: Progress) -> list[AttentionRecord]:
    """The texts have one length, and are the samples of a batch."""
    length = len(texts[0])
    traces: list[Trace] = []
    for ids in texts:
        traces.append(model.trace(ids, lambda done: advance(len(traces) * length + done, len(texts) * length)))
    left_out = {name: reason for trace in traces for name, reason in trace.left_out.items()}
    names = [name for name in traces[0].layers if name not in left_out]
    if not names:
        reason = next(iter(left_out.values()), None)
        raise ValueError(f"no layer of {path} can be shown, since {reason}" if reason else f"{path} has no attention")
    for reason in dict.fromkeys(left_out.values()):
        layers = ", ".join(name for name in left_out if left_out[name] == reason)
        log.warning("a layer is left out, of the rollout too, where %s: %s", reason, layers)
    records = []
    for name in names:
        samples = [trace.layers.pop(name) for trace in traces]  # So that only one layer is ever held twice.
        q, k = np.stack([x.q for x in samples]), np.stack([x.k for x in samples])
        records.append(AttentionRecord(name, q, k, samples[0].options))
    return records


def _capture(path: Path, records: list[AttentionRecord]) -> Capture:
    recorder = Recorder(Interventions(set(), {}, None))
    recorder._calls = dict(enumerate(records))
    return Capture(recorder, SimpleNamespace(name_or_path=path.name))


def run_gguf(path: Path, text: str, advance: Progress) -> Capture:
    with open_gguf(path) as model:
        ids = model.tokenize(text)
        if not ids:
            raise ValueError("the text has no tokens")
        if model.most_tokens is not None and len(ids) > model.most_tokens:
            log.warning("the text has %d tokens, and is cut to the model's %d", len(ids), model.most_tokens)
            after = model.marks()[1]
            ids = ids[: model.most_tokens - len(after)] + after
        records = _records(model, path, [ids], advance)
        tokens = labels_of_bytes([model.piece(token) for token in ids])
    for record in records:
        record.query_tokens = record.key_tokens = tokens
    return _capture(path, records)


def score_gguf(path: Path, length: int | None, samples: int, seed: int, advance: Progress) -> HeadTable:
    """As `score_pretrained`."""
    with open_gguf(path) as model:
        before, after = model.marks()
        if not before and not after and (first := model.first_token()) is not None:
            before = [first]
        length = copy_length(length, model.most_tokens and model.most_tokens - len(before) - len(after), str(path))
        rows = repeated_tokens(model.plain_tokens(), length, samples, seed).tolist()
        records = _records(model, path, [[*before, *row, *after] for row in rows], advance)
    return role_scores(_capture(path, records), samples, len(before), length)
