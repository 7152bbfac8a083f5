"""Whole models in ONNX Runtime, before and after rewriting with `unpad`."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from ...onnxruntime._files import load, save
from ...onnxruntime._rewrite import rewrite
from ..compare.comparison import differences, timed
from ..compare.texts import mixed_lengths
from ..onnx_trial.convert import activation_bits, allowed_differences, compare_blocks
from ..onnx_trial.samples import with_tokens
from ..onnx_trial.sessions import file_runner, rewriting_runner
from .workload import OURS, compared, require_agreement

_STOCK, _OPTIMIZED = "ONNX Runtime", "its transformer optimizer"
_SESSION = "Headwise's own session"
_MASK = "attention_mask"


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


def _models(folder: Path) -> Iterator[tuple[str, dict[str, Path], list[np.ndarray]]]:
    for name, file in (("MiniLM", "model"), ("MiniLM, quantized", "model_quantized")):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
        logging.disable(logging.WARNING)
        optimize_model(str(path), "bert", 12, 384).save_model_to_file(str(folder / "optimized.onnx"))
        logging.disable(logging.NOTSET)
        yield name, {_STOCK: path, _OPTIMIZED: folder / "optimized.onnx"}, _MINILM_BATCHES
    _export_modernbert(folder / "modernbert.onnx")
    yield "ModernBERT-base", {_STOCK: folder / "modernbert.onnx"}, [_mask([8192], 8192)]


def _measure(name: str, paths: dict[str, Path], mask: np.ndarray, rounds: int) -> dict[str, Any]:
    original = load(paths[_STOCK])
    feeds = with_tokens(original, np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask, mask)
    with ExitStack() as stack:
        runners = {peer: file_runner(path, _MASK) for peer, path in paths.items()}
        runners[_SESSION] = rewriting_runner(paths[_STOCK], _MASK)
        contenders = {peer: partial(stack.enter_context(runner).run, feeds) for peer, runner in runners.items()}
        first = {peer: run() for peer, run in contenders.items()}
        found = differences(first[OURS].outputs, first[_STOCK].outputs)
        for difference, tolerance in zip(found, allowed_differences(paths[_STOCK], feeds, _MASK, found), strict=True):
            require_agreement(name, difference, tolerance)
        outcomes = timed(contenders, first, rounds, lambda _: None)
    if activation_bits(original) == 8:
        require_agreement(name, compare_blocks(paths[_STOCK], feeds)[0], 1e-4)
    seconds = {peer: outcome.seconds for peer, outcome in outcomes.items()}
    row = compared(
        name, "{}x{}".format(*mask.shape), seconds, [peer for peer in seconds if peer in (_OPTIMIZED, _SESSION)]
    )
    peaks = {peer: outcome.peak_megabytes for peer, outcome in outcomes.items()}
    return asdict(replace(row, difference=float(found.max()))) | {"peak_megabytes": peaks}


def measure_models(rounds: int, announce: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for name, paths, masks in _models(Path(folder)):
            if reason := rewrite(model := load(paths[_STOCK]), unpad=True).padding_reason:
                raise RuntimeError(f"{name} keeps its padding, since {reason}")
            save(model, paths.setdefault(OURS, Path(folder, "ours.onnx")))
            for mask in masks:
                label = f"{name}, {mask.mean():.0%} real"
                announce("onnx: {}, {} × {}".format(label, *mask.shape))
                yield _measure(label, paths, mask, rounds)
