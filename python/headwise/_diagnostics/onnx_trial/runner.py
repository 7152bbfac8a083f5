"""A session in a process of its own, whose peak memory is then the model's."""

import ctypes
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_session: Any = None
#: ONNX Runtime's threads spin for a while after a run.
_REST_SECONDS = 0.15
_BURST_SECONDS = 0.1


class RunError(RuntimeError):
    """ONNX Runtime could not load a model, or run it."""


@dataclass
class Outcome:
    outputs: list[Any]
    seconds: float
    peak_megabytes: float


def _peak_megabytes() -> float:
    if sys.platform == "linux":  # There getrusage counts the parent too.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak.
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1] / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _run(path: Path, library: str, threads: int, feeds: Mapping[str, np.ndarray]) -> Outcome:
    import onnxruntime

    global _session
    try:
        if _session is None:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 4
            options.register_custom_ops_library(library)
            _session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        burst: list[float] = []
        while sum(burst) < _BURST_SECONDS:
            start = time.perf_counter()
            outputs = _session.run(None, feeds)
            burst.append(time.perf_counter() - start)
    except Exception as error:  # ONNX Runtime's have no other base.
        raise RunError(str(error).strip()) from None
    return Outcome(outputs, statistics.median(burst), _peak_megabytes())


class Runner(ProcessPoolExecutor):
    def __init__(self, path: Path, threads: int) -> None:
        from ...onnxruntime import library_path

        super().__init__(1, multiprocessing.get_context("spawn"))
        self._arguments = (path, library_path(), threads)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Outcome:
        try:
            return self.submit(_run, *self._arguments, feeds).result()
        except BrokenExecutor:
            raise RuntimeError(f"the process that ran {self._arguments[0]} died, perhaps for lack of memory") from None


def timed(
    runners: Mapping[str, Runner],
    feeds: Mapping[str, np.ndarray],
    first: Mapping[str, Outcome],
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Outcome]:
    """The median of runs in turn, for about 20 seconds. Where one round takes longer, the `first` runs count."""
    rounds = min(rounds, int(20 / sum(outcome.seconds for outcome in first.values())))
    runs: dict[str, list[Outcome]] = {name: [] if rounds else [outcome] for name, outcome in first.items()}
    for done in range(rounds):
        announce(f"round {done + 1} of {rounds}")
        for name, runner in runners.items():
            time.sleep(_REST_SECONDS)
            runs[name].append(runner.run(feeds))
    return {
        name: Outcome(own[-1].outputs, statistics.median(run.seconds for run in own), own[-1].peak_megabytes)
        for name, own in runs.items()
    }


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The largest relative one among the outputs. It is infinite if they differ in where they are finite."""
    largest = 0.0
    for pair in zip(ours, theirs, strict=True):
        if not (isinstance(pair[1], np.ndarray) and pair[1].dtype.kind in "biuf"):
            continue
        actual, expected = (output.astype(np.float64) for output in pair)
        finite = np.isfinite(expected)
        if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        error = np.linalg.norm(actual[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) + 1e-30)
        largest = max(largest, np.inf if np.isnan(error) else float(error))
    return largest
