"""Two ranks of one thread each on loopback, against one such process with the whole sequence."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ... import distributed
from ..._engine.attention import attention
from .attention import with_backward
from .shapes import Shape, parse_shape
from .timing import median_seconds
from .workload import OURS, Row, Settings, compared, relative_difference, require_agreement

_RANKS, _ALONE = 2, "one rank"
_SEQUENCE = replace(parse_shape("1,8,16384,64"), causal=True)
_CASES = (
    (replace(_SEQUENCE, name="Two ranks, zigzag"), "zigzag"),
    (replace(_SEQUENCE, name="With backward", backward=True), "zigzag"),
    (replace(_SEQUENCE, name="Two ranks, contiguous"), "contiguous"),
)


def _measure(shape: Shape, layout: str, rounds: int) -> Row:
    torch.manual_seed(0)
    whole = list(torch.randn(3, shape.batch, shape.heads, shape.keys, shape.size))
    own = [distributed.shard(x, layout=layout) for x in whole]
    functions: dict[str, Callable[[], Any]] = {
        OURS: partial(distributed.attention, *own, layout=layout, causal=True),
        _ALONE: partial(attention, *whole, causal=True),
    }
    difference = relative_difference(distributed.gather(functions[OURS](), layout=layout), functions[_ALONE]())
    require_agreement(shape.name, difference, 1e-5)
    if shape.backward:
        functions = {OURS: with_backward(functions[OURS], own), _ALONE: with_backward(functions[_ALONE], whole)}

    def run(name: str) -> None:
        """Rank 0 leads, so that both make the same calls however it times them."""
        dist.broadcast_object_list([name])
        functions[name]()
        dist.barrier()

    seconds = {OURS: 1.0, _ALONE: 1.0}
    if dist.get_rank() == 0:
        seconds = median_seconds({name: partial(run, name) for name in functions}, rounds, budget=60)
        dist.broadcast_object_list([None])
    else:
        _follow(functions[OURS])
    return compared(
        shape.name, str(shape), seconds, gflops=shape.operations / seconds[OURS] / 1e9, difference=difference
    )


def _follow(function: Callable[[], Any]) -> None:
    order: list[str | None] = [None]
    while True:
        dist.broadcast_object_list(order)
        if order[0] is None:
            return
        if order[0] == OURS:
            function()
        dist.barrier()


def _run_rank(store: Path, rounds: int, rank: int) -> list[Row]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=5), _RANKS, rank)
    try:
        return [_measure(shape, layout, rounds) for shape, layout in _CASES]
    finally:
        dist.destroy_process_group()


def rank_rows(settings: Settings) -> list[Row]:
    settings.announce(f"{_RANKS} ranks")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(_RANKS, spawn) as pool:
        leader, *_ = pool.map(partial(_run_rank, Path(folder) / "store", settings.rounds), range(_RANKS))
    return leader
