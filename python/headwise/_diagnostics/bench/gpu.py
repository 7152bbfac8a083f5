"""The GPU tables: Headwise against each back end of PyTorch's attention, and FlexAttention."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._engine import cuda
from ..machine import describe_machine
from .attention import FLEX, TOLERANCES, contenders
from .shapes import Shape
from .timing import median_seconds
from .workload import OURS, Row, Settings, compared, relative_difference, require_agreement, with_every_peer

FLASH = "flash"
_BACKENDS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_BURST_SECONDS = 0.01


def _repeat(function: Callable[[], Any], backend: SDPBackend, count: int) -> Any:
    """It waits once for all the calls, as a model would."""
    with sdpa_kernel(backend):
        for _ in range(count):
            result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def _able_contenders(shape: Shape, with_flex: bool) -> tuple[dict[str, Callable[[int], Any]], float, dict[str, str]]:
    """Each takes a number of calls. With them come the largest difference from ours, and why the others failed."""
    functions = contenders(shape, with_flex)[0]
    able: dict[str, Callable[[int], Any]] = {OURS: partial(_repeat, functions[OURS], SDPBackend.MATH)}
    ours, difference, failures = able[OURS](1), 0.0, {}
    peers = {name: partial(_repeat, functions["PyTorch"], backend) for name, backend in _BACKENDS.items()}
    peers |= {FLEX: partial(_repeat, functions[FLEX], SDPBackend.MATH)} if with_flex else {}
    for name, peer in peers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They say at length why a back end refuses.
                theirs = peer(1)
        except RuntimeError as error:
            failures[name] = " ".join(str(error).split())[:200]
            continue
        able[name] = peer
        difference = max(relative_difference(ours, theirs), difference)
    return able, difference, failures


def measure_on_device(shape: Shape, rounds: int, bandwidth: float | None = None, with_flex: bool = True) -> Row:
    able, difference, failures = _able_contenders(shape, with_flex and not shape.dropout)  # It has no dropout.
    if shape.dropout:
        difference = _able_contenders(replace(shape, dropout=0.0), False)[1]
    require_agreement(shape.name, difference, TOLERANCES[shape.dtype])
    start = time.perf_counter()
    able[OURS](1)
    count = int(_BURST_SECONDS / (time.perf_counter() - start)) + 1
    bursts = median_seconds({name: partial(run, count) for name, run in able.items()}, rounds, budget=2)
    seconds = {name: total / count for name, total in bursts.items()}
    row = compared(shape.name, str(shape), seconds, difference=difference, failures=failures)
    share = shape.cache_bytes / seconds[OURS] / bandwidth if bandwidth and shape.queries == 1 else None
    return with_every_peer(row) | {"gflops": shape.operations / seconds[OURS] / 1e9, "share_of_read_bandwidth": share}


@cache
def _bandwidth(rounds: int) -> float:
    """Bytes a second, read and written, of a copy."""
    source = torch.randn(1 << 28, device="cuda")
    copy = partial(_repeat, partial(torch.empty_like(source).copy_, source), SDPBackend.MATH, 10)
    return 20 * source.nbytes / median_seconds({"copy": copy}, rounds)["copy"]


def describe_gpu(rounds: int) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("--device is cuda, and PyTorch sees no GPU")
    if reason := cuda.unsupported_reason(torch.cuda.current_device()):
        raise RuntimeError(reason)
    gpu = {"gpu": torch.cuda.get_device_name(), "read_gb_per_second": _bandwidth(rounds) / 1e9}
    return {"machine": describe_machine() | gpu, "peers": {"torch": metadata.version("torch")}}


def gpu_rows(settings: Settings) -> Iterator[Row]:
    for shape in settings.shapes:
        settings.announce(str(shape))
        yield measure_on_device(shape, settings.rounds, _bandwidth(settings.rounds))
