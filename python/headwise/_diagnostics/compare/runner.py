"""Measures a job, here or in a process of its own, whose peak memory is then the job's."""

import ctypes
import multiprocessing
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..._engine.fallback import FallbackWarning
from ..._engine.runtime import call_counts

_BURST_SECONDS = 0.1


class RunError(RuntimeError):
    """The host could not load a model, or run it."""


class Job:
    """A loaded model, and what a user does with it."""

    is_unpadded = False
    #: The seconds of parts of the latest run, by name.
    stages: Mapping[str, float] = {}

    def run(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def comparable(self, results: Any) -> list[Any]:
        """What `run` gave, as arrays. This is not timed."""
        return [results]


@dataclass
class Outcome:
    outputs: list[Any]
    seconds: float
    #: None if the job had no process of its own.
    peak_megabytes: float | None = None
    stages: Mapping[str, float] = field(default_factory=dict)
    #: Whether Headwise's kernels ran.
    is_served: bool = False
    is_unpadded: bool = False
    #: Why anything stayed with the host.
    fallbacks: Sequence[str] = ()


def measure(job: Job, *inputs: Any) -> Outcome:
    """A short job runs several times."""
    burst, calls = list[float](), call_counts()["forward"]
    while sum(burst) < _BURST_SECONDS:
        results = None  # Or two runs' results would be in memory at once.
        start = time.perf_counter()
        results = job.run(*inputs)
        burst.append(time.perf_counter() - start)
    is_served = call_counts()["forward"] > calls
    return Outcome(job.comparable(results), statistics.median(burst), None, job.stages, is_served, job.is_unpadded)


def megabytes_of(process: int | str, field: str = "VmHWM") -> float:
    """On Linux. By default, the peak of its resident memory."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 / 1e6


def _own_peak_megabytes() -> float:
    if sys.platform == "linux":  # There getrusage counts the parent too.
        return megabytes_of("self")
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak.
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1] / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


#: In a runner's process, its job.
_job: Job | None = None


def _run(load: Callable[[], Job], inputs: Sequence[Any]) -> Outcome:
    global _job
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            _job = _job or load()
            outcome = measure(_job, *inputs)
    except Exception as error:  # The hosts' have no other base.
        raise RunError(str(error).strip() or type(error).__name__) from None
    reasons = [str(warning.message).split(": ", 1)[-1] for warning in caught if warning.category is FallbackWarning]
    return replace(outcome, peak_megabytes=_own_peak_megabytes(), fallbacks=reasons)


class Runner(ProcessPoolExecutor):
    def __init__(self, load: Callable[[], Job]) -> None:
        """`load` is pickled, and called before the first run."""
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._load = load

    def run(self, *inputs: Any) -> Outcome:
        try:
            return self.submit(_run, self._load, inputs).result()
        except BrokenExecutor:
            raise RuntimeError("the process that ran the model died, perhaps for lack of memory") from None
