"""Whole models in ONNX Runtime, before and after rewriting."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from ..._engine.runtime import get_num_threads
from ...onnxruntime._files import load, save
from ...onnxruntime._rewrite import rewrite
from ..onnx_trial.convert import allowed_differences, compare_blocks, is_quantized
from ..onnx_trial.runner import Runner, differences, timed
from .workload import OURS, compared, require_agreement

_STOCK, _OPTIMIZED = "ONNX Runtime", "its transformer optimizer"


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


def _models(folder: Path) -> Iterator[tuple[str, dict[str, Path], list[tuple[int, int]]]]:
    for name, file in (("MiniLM", "model"), ("MiniLM, quantized", "model_quantized")):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
        logging.disable(logging.WARNING)
        optimize_model(str(path), "bert", 12, 384).save_model_to_file(str(folder / "optimized.onnx"))
        logging.disable(logging.NOTSET)
        yield name, {_STOCK: path, _OPTIMIZED: folder / "optimized.onnx"}, [(8, 512), (32, 128), (1, 12)]
    _export_modernbert(folder / "modernbert.onnx")
    yield "ModernBERT-base", {_STOCK: folder / "modernbert.onnx"}, [(1, 8192)]


def measure_models(rounds: int, announce: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for name, paths, shapes in _models(Path(folder)):
            model = load(paths[_STOCK])
            rewrite(model)
            save(model, paths.setdefault(OURS, Path(folder, "ours.onnx")))
            for shape in shapes:
                announce(f"onnx: {name}, {shape[0]} × {shape[1]}")
                tokens = np.random.default_rng(0).integers(1000, 30000, shape)
                given = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
                feeds = {str(value.name): given[str(value.name)] for value in model.graph.inputs}
                with ExitStack() as stack:
                    runners = {
                        peer: stack.enter_context(Runner(path, get_num_threads())) for peer, path in paths.items()
                    }
                    first = {peer: runner.run(feeds) for peer, runner in runners.items()}
                    found = differences(first[OURS].outputs, first[_STOCK].outputs)
                    allowed = allowed_differences(paths[_STOCK], feeds, first[_STOCK].outputs, found)
                    for difference, tolerance in zip(found, allowed, strict=True):
                        require_agreement(name, difference, tolerance)
                    outcomes = timed(runners, feeds, first, rounds, lambda _: None)
                if is_quantized(model):
                    require_agreement(name, compare_blocks(paths[_STOCK], feeds)[0], 1e-4)
                seconds = {peer: outcome.seconds for peer, outcome in outcomes.items()}
                row = compared(name, "{}x{}".format(*shape), seconds, {_OPTIMIZED} & paths.keys())
                peaks = {peer: outcome.peak_megabytes for peer, outcome in outcomes.items()}
                yield asdict(replace(row, difference=float(found.max()))) | {"peak_megabytes": peaks}
