"""Times several functions against one another on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

_BURST_SECONDS = 0.03
_FEWEST_ROUNDS = 3


def _wait_until_idle() -> None:
    """Thread pools spin after their work, ONNX Runtime's for long, and would slow the next contender down."""
    nap = 0.01
    for _ in range(200):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def _one_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _burst(function: Callable[[], object]) -> float:
    _wait_until_idle()
    burst = [_one_call(function)]
    total = burst[0]
    while total < _BURST_SECONDS:
        burst.append(_one_call(function))
        total += burst[-1]
    # The first call of several wakes the threads and fills the caches.
    return statistics.median(burst[1:] or burst)


def median_of_turns(timers: Mapping[str, Callable[[], float]], rounds: int, budget: float = 10.0) -> dict[str, float]:
    """Each timer runs its job and gives the seconds. After three rounds, no new one starts past `budget` seconds."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistics.median(times) for name, times in samples.items()}


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int, budget: float = 10.0
) -> dict[str, float]:
    """In each round every contender runs a short burst."""
    return median_of_turns({name: partial(_burst, function) for name, function in contenders.items()}, rounds, budget)
