"""Runs the chosen tables, and gathers the report."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

from ..._engine.runtime import get_num_threads, set_num_threads
from ..machine import describe_machine
from . import shapes
from .ggml_peer import use_library
from .workload import DisagreementError, Row, Settings, Workload, deferred, is_installed, limits, measure


class Table(NamedTuple):
    module: str
    #: Takes the `Settings`. For each row, it yields a `Workload`, or a `Row` that it has measured itself.
    function: str
    packages: tuple[str, ...] = ()
    #: Headwise's extra with those. A table that has one fetches models or takes minutes, so it runs only when named.
    extra: str | None = None


_TORCH, _TRANSFORMERS = ("torch",), ("torch", "transformers")
_ON_SHAPES, _ON_GPU = Table("attention", "attention_workloads"), Table("gpu", "gpu_rows")
TABLES = dict.fromkeys(shapes.TABLES, _ON_SHAPES) | {
    "cache": Table("caches", "cache_workloads", _TORCH),
    "layer": Table("models", "layer_workloads", _TORCH),
    "model": Table("models", "model_workloads", _TRANSFORMERS),
    "epoch": Table("epochs", "epoch_workloads", _TORCH),
    "stats": Table("head_stats", "stats_workloads"),
    "memory": Table("memory", "memory_rows", _TORCH),
    "distributed": Table("distributed", "rank_rows", _TORCH),
    "scaling": Table("scaling", "scaling_rows"),
    "models": Table("padded_batches", "padded_workloads", _TRANSFORMERS, "transformers"),
    "models-memory": Table("padded_batches", "padded_memory_rows", _TRANSFORMERS, "transformers"),
    "pruning": Table("pruning", "pruning_workloads", _TRANSFORMERS, "transformers"),
    "ggml": Table("quantized", "ggml_workloads", (), "llama"),
    "llama": Table("llama", "llama_workloads", ("llama_cpp",), "llama"),
    "onnx": Table("onnx_models", "minilm_rows", ("onnxruntime", "onnx_ir", *_TRANSFORMERS), "bench"),
    "onnx-long": Table("onnx_models", "modernbert_rows", ("onnxruntime", "onnx_ir", *_TRANSFORMERS), "bench"),
}
GPU_TABLES = dict.fromkeys(shapes.GPU_TABLES, _ON_GPU)
#: By module, the distribution's name.
_PEERS = {x: x for x in ("torch", "onnxruntime", "openvino", "transformers")} | {"llama_cpp": "llama-cpp-python"}


def _reason_to_skip(name: str, table: Table, settings: Settings) -> str | None:
    needs_torch = "torch" in table.packages or (settings.shapes and all(x.needs_torch for x in settings.shapes))
    if needs_torch and not is_installed("torch"):
        return "needs PyTorch"
    if not is_installed(*table.packages):
        return f"needs {table.packages[-1]}"
    return "needs Linux" if name.endswith("memory") and sys.platform != "linux" else None


def _rows(table: Table, settings: Settings) -> Iterator[Row]:
    for job in deferred(table.module, table.function, settings)():
        yield measure(job, settings) if isinstance(job, Workload) else job


def _report_on(name: str, settings: Settings) -> dict[str, Any]:
    """A disagreement voids its own table, and leaves the others of a long run standing."""
    is_gpu, announce = settings.device == "cuda", settings.announce
    table = _ON_GPU if is_gpu else TABLES.get(name, _ON_SHAPES)
    own = settings.shapes if name == "custom" else (shapes.GPU_TABLES if is_gpu else shapes.TABLES).get(name, ())
    settings = replace(settings, shapes=own, announce=lambda step: announce(f"{name}: {step}"))
    skipped = _reason_to_skip(name, table, settings)
    try:
        rows, error = [] if skipped else list(_rows(table, settings)), None
    except DisagreementError as disagreement:
        rows, error = [], str(disagreement)
    speedups = [row["speedup"] for row in rows if row.get("speedup")]
    mean = statistics.geometric_mean(speedups) if speedups else None
    return {"rows": rows, "skipped": skipped, "error": error, "geometric_mean": mean}


def _prepare_cpu(settings: Settings) -> dict[str, Any]:
    """Gives every library the same threads, and describes the machine and the peers."""
    set_num_threads(settings.threads or get_num_threads())
    if is_installed("torch"):
        import torch

        from ... import torch as _shares_its_threads  # noqa: F401

        torch.set_num_threads(get_num_threads())
    peers = {name: metadata.version(name) for module, name in _PEERS.items() if is_installed(module)}
    if settings.ggml is not None:
        use_library(settings.ggml)
        peers.pop(_PEERS["llama_cpp"], None)
        peers["ggml"] = str(settings.ggml)
    return {"machine": describe_machine() | limits().measure(settings.rounds), "peers": peers}


def run_suite(names: Sequence[str], settings: Settings, on_table: Callable[[str, Any], None]) -> dict[str, Any]:
    report = _prepare_cpu(settings) if settings.device == "cpu" else deferred("gpu", "describe_gpu", settings.rounds)()
    tables = {}
    for name in [*names, *(["custom"] if settings.shapes else [])]:
        tables[name] = _report_on(name, settings)
        on_table(name, tables[name])
    return report | {"tables": tables}
