"""Runs the chosen tables, and gathers the report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ..._engine.runtime import get_num_threads, set_num_threads
from ..machine import describe_machine
from . import memory
from .attention import attention_workload, needs_torch
from .ggml_peer import use_library
from .head_stats import stats_workloads
from .quantized import ggml_workloads
from .scaling import measure_scaling
from .shapes import TABLES, Shape
from .workload import Limits, Workload, is_installed, measure, report_table

TABLE_NAMES = (*TABLES, "cache", "layer", "model", "epoch", "stats", "memory", "distributed", "scaling")
#: They fetch models or take many minutes, so they run only when named.
HOST_TABLES = ("models", "models-memory", "pruning", "ggml", "llama", "onnx", "onnx-long")
#: By module, the distribution's name.
_PEERS = {name: name for name in ("torch", "onnxruntime", "openvino", "transformers")} | {
    "llama_cpp": "llama-cpp-python"
}


@dataclass(frozen=True)
class HostChoices:
    """What the user picked for the tables that run inside another program."""

    model: Path | None = None
    depths: Sequence[int] = ()
    #: A libggml.so, as the peer in place of llama-cpp-python's.
    ggml: Path | None = None
    kinds: Sequence[str] = ()


def _workloads(table: str, shapes: Sequence[Shape], threads: int) -> Iterable[Workload]:
    if table == "stats":
        return stats_workloads()
    if table == "cache":
        from .caches import cache_workloads

        return cache_workloads()
    if table == "epoch":
        from .epochs import epoch_workloads

        return epoch_workloads()
    if table == "models":
        from .padded_batches import padded_workloads

        return padded_workloads()
    if table == "pruning":
        from .pruning import pruning_workloads

        return pruning_workloads()
    if table in ("layer", "model"):
        from . import models

        return models.layer_workloads() if table == "layer" else models.model_workloads()
    return (attention_workload(shape, threads) for shape in shapes if is_installed("torch") or not needs_torch(shape))


def _obstacle(table: str, shapes: Sequence[Shape]) -> str | None:
    if table not in ("stats", "scaling", *HOST_TABLES) and not is_installed("torch") and all(map(needs_torch, shapes)):
        return "needs PyTorch"
    if table == "model" and not is_installed("transformers"):
        return "needs transformers"
    return "needs Linux" if table.endswith("memory") and not memory.is_measurable() else None


def _rows(
    table: str,
    shapes: Sequence[Shape],
    choices: HostChoices,
    limits: Limits,
    rounds: int,
    on_row: Callable[[str], None],
) -> list[dict[str, Any]]:
    if table == "memory":
        on_row(table)
        return [memory.peak_memory(shape) for shape in memory.SHAPES]
    if table == "models-memory":
        from .padded_batches import padded_memory

        return list(padded_memory(on_row))
    if table == "distributed":
        from .distributed import measure_ranks

        on_row(table)
        return measure_ranks(rounds)
    if table == "scaling":
        return measure_scaling(rounds, on_row)
    if table in ("onnx", "onnx-long"):
        from .onnx_models import measure_models

        return list(measure_models(table == "onnx-long", rounds, on_row))

    def measured(workload: Workload) -> dict[str, Any]:
        on_row(f"{table}: {workload.name}")
        return asdict(measure(workload, limits, rounds))

    if table == "ggml":
        return [measured(workload) for workload in ggml_workloads(choices.kinds)]
    if table == "llama":
        from .llama import llama_workloads, with_rates

        return [with_rates(measured(workload)) for workload in llama_workloads(choices.model, choices.depths, on_row)]
    return [measured(workload) for workload in _workloads(table, shapes, get_num_threads())]


def run_suite(
    tables: Sequence[str],
    own_shapes: Sequence[Shape],
    choices: HostChoices,
    threads: int | None,
    rounds: int,
    on_row: Callable[[str], None],
    on_table: Callable[[str, dict[str, Any]], None],
) -> dict[str, Any]:
    set_num_threads(get_num_threads() if threads is None else threads)
    if is_installed("torch"):
        import torch

        from ... import torch as _shares_its_threads  # noqa: F401

        torch.set_num_threads(get_num_threads())
    limits = Limits()
    peers = {name: metadata.version(name) for module, name in _PEERS.items() if is_installed(module)}
    if choices.ggml is not None:
        use_library(choices.ggml)
        peers.pop(_PEERS["llama_cpp"], None)
        peers["ggml"] = str(choices.ggml)
    report: dict[str, Any] = {"machine": describe_machine() | limits.measure(rounds), "peers": peers, "tables": {}}
    for name in [*tables, *(["custom"] if own_shapes else [])]:
        shapes = own_shapes if name == "custom" else TABLES.get(name, ())
        measure_rows = partial(_rows, name, shapes, choices, limits, rounds, on_row)
        report["tables"][name] = report_table(measure_rows, _obstacle(name, shapes))
        on_table(name, report["tables"][name])
    return report
