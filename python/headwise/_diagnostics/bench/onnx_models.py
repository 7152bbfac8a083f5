"""Whole models in ONNX Runtime, in Headwise's session with `unpad` and in a stock one."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from ...onnxruntime._files import load
from ..compare.comparison import differences, rest
from ..compare.texts import mixed_lengths
from ..onnx_trial.convert import activation_bits, allowed_differences, compare_blocks
from ..onnx_trial.samples import with_tokens
from ..onnx_trial.sessions import file_runner, rewriting_runner
from .timing import median_of_turns
from .workload import OURS, Row, Settings, compared, require_agreement

_STOCK, _OPTIMIZED = "ONNX Runtime", "its transformer optimizer"
_MASK = "attention_mask"
_LONG = 4096


def _mask(lengths: Any, length: int) -> np.ndarray:
    return np.arange(length) < np.array(lengths)[:, None]


_MINILM_BATCHES = [
    _mask(mixed_lengths(32, 8, 256, 0.23), 256),
    _mask(mixed_lengths(32, 8, 46, 0.5), 256),  # Sentences, padded as Chroma pads them.
    *(_mask([length] * rows, length) for rows, length in ((8, 512), (32, 128), (1, 12))),
]


def _export_modernbert(path: Path) -> None:
    """ModernBERT-base, with random weights."""
    torch.manual_seed(0)
    model = transformers.ModernBertModel(transformers.ModernBertConfig(attn_implementation="eager")).eval()
    names = ["input_ids", "attention_mask"]
    inputs = {name: torch.ones(2, 256, dtype=torch.int64) for name in names}
    axes = {name: {0: "batch", 1: "length"} for name in names}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (), path, kwargs=inputs, input_names=names, dynamic_axes=axes, dynamo=False)


def _measure(model: str, paths: dict[str, Path], mask: np.ndarray, settings: Settings) -> Row:
    name, shape = f"{model}, {mask.mean():.0%} real", "{} × {}".format(*mask.shape)
    settings.announce(f"{name}, {shape}")
    original = load(paths[_STOCK])
    feeds = with_tokens(original, np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask, mask)
    runners = {OURS: rewriting_runner(paths[_STOCK], _MASK)} | {x: file_runner(paths[x], _MASK) for x in paths}
    latest = {}

    def run(peer: str) -> float:
        rest()
        latest[peer] = runners[peer].run(feeds)
        return latest[peer].seconds

    with ExitStack() as stack:
        for runner in runners.values():
            stack.enter_context(runner)
        # One short query's time varies widely.
        rounds = settings.rounds * (5 if mask.size < 100 else 1)
        seconds = median_of_turns({peer: partial(run, peer) for peer in runners}, rounds, budget=15)
    if not latest[OURS].is_unpadded:
        raise RuntimeError(f"{name} keeps its padding")
    found = differences(latest[OURS].outputs, latest[_STOCK].outputs)
    for difference, tolerance in zip(found, allowed_differences(paths[_STOCK], feeds, _MASK, found), strict=True):
        require_agreement(name, difference, tolerance)
    if activation_bits(original) == 8:
        require_agreement(name, compare_blocks(paths[_STOCK], feeds)[0], 1e-4)
    peaks = {peer: outcome.peak_megabytes for peer, outcome in latest.items()}
    return compared(name, shape, seconds, paths.keys() - {_STOCK}, difference=float(found.max()), peak_megabytes=peaks)


def minilm_rows(settings: Settings) -> Iterator[Row]:
    for name, file, batches in (("MiniLM", "model", 5), ("MiniLM quantized", "model_quantized", 1)):
        with tempfile.TemporaryDirectory() as folder:
            stock = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
            paths = {_STOCK: Path(stock), _OPTIMIZED: Path(folder, "optimized.onnx")}
            logging.disable(logging.WARNING)
            optimize_model(stock, "bert", 12, 384).save_model_to_file(str(paths[_OPTIMIZED]))
            logging.disable(logging.NOTSET)
            yield from (_measure(name, paths, mask, settings) for mask in _MINILM_BATCHES[:batches])


def modernbert_rows(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        _export_modernbert(path := Path(folder, "modernbert.onnx"))
        yield _measure("ModernBERT-base", {_STOCK: path}, _mask([_LONG], _LONG), settings)
