"""Trains and measures the study's models."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _core
from ..._engine.attention import attention_weights
from ..._engine.runtime import get_num_threads
from ..._inspect.head_stats import head_stats
from ..._inspect.records import ModelRun
from ..._models import shifted_copy

SAMPLES = {"train": 10_000, "validation": 500, "test": 2_000}
STEPS_IN_EPOCH = -(-SAMPLES["train"] // 64)
#: The task is learned early, so validation is frequent at first.
EARLY_EPOCHS, EARLY_INTERVAL, LATE_INTERVAL = 2, 8, 52
WIDTH = 64
_MAP_SAMPLES = 64


class Setup(NamedTuple):
    heads: int = 4
    length: int = 20
    positions: bool = True


BASELINE = Setup()


@dataclass
class Run:
    setup: Setup
    seed: int
    model: _core.Model
    curve: list[dict[str, float]] = field(default_factory=list)
    test_accuracy: float = 0
    #: Means over some test samples: [heads, length, length], and for each head.
    maps: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    previous: list[float] = field(default_factory=list)
    entropy: float = 0
    #: Test accuracy by the number of heads kept.
    pruned: dict[int, float] = field(default_factory=dict)

    @property
    def steps_to_99(self) -> int | None:
        return next((int(point["step"]) for point in self.curve if point["validation_accuracy"] >= 0.99), None)

    @property
    def parameters(self) -> int:
        return int(self.model.summary()["parameters"])

    def to_json(self) -> dict[str, Any]:
        return self.setup._asdict() | {
            "seed": self.seed,
            "parameters": self.parameters,
            "curve": self.curve,
            "steps_to_99": self.steps_to_99,
            "test_accuracy": self.test_accuracy,
            "previous_token_weight": self.previous,
            "entropy": self.entropy,
            "pruning": [{"heads": heads, "test_accuracy": accuracy} for heads, accuracy in self.pruned.items()],
        }


def steps(run: Run) -> float:
    """Those to 99% validation accuracy, which are infinite if it never got there."""
    return math.inf if run.steps_to_99 is None else run.steps_to_99


def make_sets(length: int) -> dict[str, dict[str, NDArray[Any]]]:
    """The same for every run of one length."""
    return {name: shifted_copy.make_data(count, length, seed) for seed, (name, count) in enumerate(SAMPLES.items())}


def _accuracy(model: _core.Model, data: dict[str, Any]) -> float:
    return model.evaluate(data, None)[1] or 0.0


def _measure(run: Run, sets: dict[str, dict[str, Any]]) -> None:
    """Fills in a trained run's results. Only the runs that vary the heads are pruned."""
    run.test_accuracy = _accuracy(run.model, sets["test"])
    some = ModelRun(run.model, {"x": sets["test"]["x"][:_MAP_SAMPLES]})
    records = [some.layers(sample)[0] for sample in range(_MAP_SAMPLES)]
    q, k = np.stack([layer.q for layer in records]), np.stack([layer.k for layer in records])
    stats = head_stats(q, k)
    run.maps = attention_weights(q, k).mean(axis=0)
    run.previous, run.entropy = stats["previous"].mean(axis=0).tolist(), float(stats["entropy"].mean())
    if run.setup._replace(heads=BASELINE.heads) != BASELINE or run.setup.heads == 1:
        return
    model, run.pruned = run.model, {run.setup.heads: run.test_accuracy}
    for heads in range(run.setup.heads - 1, 0, -1):
        model = model.prune(sets["validation"], heads, None)[0]
        run.pruned[heads] = _accuracy(model, sets["test"])


def _train(
    setup: Setup, seed: int, epochs: int, sets: dict[str, Any], threads: int, on_step: Callable[[int], None]
) -> Run:
    run = Run(setup, seed, _core.Model.parse(shifted_copy.source(*setup, epochs), "", seed))
    run.model.set_threads(threads)

    def validate(step: int) -> None:
        loss, accuracy = run.model.evaluate(sets["validation"], None)
        run.curve.append({"step": step, "validation_loss": loss, "validation_accuracy": accuracy or 0.0})

    def after_step(epoch: int, _epochs: int, step: int, steps: int, _loss: float) -> None:
        done = (epoch - 1) * steps + step
        if done % (EARLY_INTERVAL if epoch <= EARLY_EPOCHS else LATE_INTERVAL) == 0 or done == epochs * steps:
            validate(done)
        on_step(setup.length)

    validate(0)
    run.model.train(sets["train"], "", None, None, False, None, True, after_step, None)
    _measure(run, sets)
    return run


def train_all(setups: list[Setup], seeds: int, epochs: int, progress: Callable[[int, int, str], None]) -> list[Run]:
    """Runs go side by side, since threads that never meet lose no time. The results do not depend on that."""
    sets = {length: make_sets(length) for length in {setup.length for setup in setups}}
    jobs = sorted(((setup, seed) for setup in setups for seed in range(seeds)), key=lambda job: -job[0].length)
    total = sum(setup.length for setup, _ in jobs) * epochs * STEPS_IN_EPOCH
    workers = min(get_num_threads(), len(jobs))
    lock, abandoned, done = threading.Lock(), threading.Event(), 0

    def on_step(length: int) -> None:
        nonlocal done
        if abandoned.is_set():
            raise KeyboardInterrupt
        with lock:
            done += length
            progress(done, total, f"training {len(jobs)} models")

    with ThreadPoolExecutor(workers) as pool:
        threads = get_num_threads() // workers
        futures = [
            pool.submit(_train, setup, seed, epochs, sets[setup.length], threads, on_step) for setup, seed in jobs
        ]
        try:
            return sorted((future.result() for future in futures), key=lambda run: (setups.index(run.setup), run.seed))
        finally:
            abandoned.set()


class Grid:
    """The runs, by the variable under test."""

    def __init__(self, runs: list[Run], heads: list[int], lengths: list[int]) -> None:
        def of(**changed: Any) -> list[Run]:
            return [run for run in runs if run.setup == BASELINE._replace(**changed)]

        self.runs = runs
        self.baseline = of()
        self.without_positions = of(positions=False)
        self.by_heads = {count: of(heads=count) for count in heads}
        self.by_length = {length: of(length=length) for length in lengths}
