"""Efficiency on this machine's threads, and on simulated ones."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ... import _core
from ..._engine.runtime import get_num_threads, set_num_threads
from .attention import contenders
from .shapes import PREFILL, Shape, named
from .timing import median_seconds
from .workload import OURS, Row, Settings, is_installed

SIMULATED = (16, 64, 192)
_PROMPTS = [shape for shape in PREFILL if shape.name in ("BERT long", "ViT", "Whisper", "GPT-2")]
SHAPES = (
    *_PROMPTS,
    *(replace(shape, name=f"{shape.name}, training", backward=True) for shape in _PROMPTS),
    named("Grouped decode", "1,32/8,1x32768,128"),
    named("Multi-query decode", "1,48/1,1x65536,128"),
    named("Batched decode", "8,12,1x4096,64"),
)


def _on_threads(threads: int, call: Callable[[], Any]) -> None:
    set_num_threads(threads)
    call()


def _row(shape: Shape, most: int, rounds: int) -> Row:
    call = contenders(shape)[0][OURS]
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    real = median_seconds({str(count): partial(_on_threads, count, call) for count in counts}, rounds, budget=4)
    rounds = min(rounds, max(3, int(1 / real["1"])))
    # Each round has its own time on one thread, since the machine's speed drifts.
    times = [{count: _core.simulated_seconds(count, call) for count in (1, *SIMULATED)} for _ in range(rounds)]
    return {
        "name": shape.name,
        "shape": str(shape),
        "one_thread_seconds": real["1"],
        "efficiency": {str(count): real["1"] / real[str(count)] / count for count in counts[1:]},
        "simulated_efficiency": {str(n): statistics.median(x[1] / x[n] / n for x in times) for n in SIMULATED},
    }


def scaling_rows(settings: Settings) -> Iterator[Row]:
    """Efficiency is the time on one thread, over the threads times their time."""
    most = get_num_threads()
    try:
        for shape in (x for x in SHAPES if is_installed("torch") or not x.needs_torch):
            settings.announce(shape.name)
            yield _row(shape, most, settings.rounds)
    finally:
        set_num_threads(most)
