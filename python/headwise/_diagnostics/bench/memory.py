"""Peak memory of a training step's attention, each contender in a process of its own."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..compare.runner import megabytes_of
from .attention import contenders
from .shapes import Shape, named
from .workload import OURS, Row, Settings

_STEP = replace(named("Training", "1,8,4096,64"), backward=True)


def peak_and_result(step: Callable[[], Any]) -> tuple[float, Any]:
    """The MiB that `step` adds to the process at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes_of("self", "VmRSS")
    result = step()
    return (megabytes_of("self") - before) * 1e6 / 2**20, result


def memory_row(name: str, shape: str, measure: Callable[[str], float], settings: Settings) -> Row:
    """`measure` takes a contender's name, and gives its MiB."""
    settings.announce(name)
    mib = {}
    for contender in (OURS, "PyTorch"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            mib[contender] = pool.submit(measure, contender).result()
    return {"name": name, "shape": shape, "extra_megabytes": mib}


def _extra_mib(shape: Shape, contender: str) -> float:
    contenders(replace(shape, queries=256, keys=256))[0][contender]()  # Loads code and starts threads.
    peak, gradients = peak_and_result(contenders(shape)[0][contender])
    results = gradients[0].nbytes + sum(gradient.nbytes for gradient in gradients)
    return max(float(peak - results / 2**20), 0.0)


def memory_rows(settings: Settings) -> Iterator[Row]:
    """MiB beyond the inputs, the output and the gradients."""
    for shape in (_STEP, replace(_STEP, name="With dropout", dropout=0.1)):
        yield memory_row(shape.name, str(shape), partial(_extra_mib, shape), settings)
