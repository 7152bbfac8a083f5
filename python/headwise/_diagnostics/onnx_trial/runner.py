"""A session in a process of its own, whose peak memory is then the model's."""

import ctypes
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # A runner's process imports this file, and its peak memory is to be the session's.
    import onnx_ir as ir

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


def _run(
    path: Path, library: str, threads: int, entries: Mapping[str, str], feeds: Mapping[str, np.ndarray]
) -> Outcome:
    import onnxruntime

    global _session
    try:
        if _session is None:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 4
            options.register_custom_ops_library(library)
            for key, value in entries.items():
                options.add_session_config_entry(key, value)
            # Older releases look in another folder for the weights only if the model comes as bytes.
            _session = onnxruntime.InferenceSession(
                path.read_bytes() if entries else path, options, ["CPUExecutionProvider"]
            )
        burst: list[float] = []
        while sum(burst) < _BURST_SECONDS:
            start = time.perf_counter()
            outputs = _session.run(None, feeds)
            burst.append(time.perf_counter() - start)
    except Exception as error:  # ONNX Runtime's have no other base.
        raise RunError(str(error).strip()) from None
    return Outcome(outputs, statistics.median(burst), _peak_megabytes())


def _block_differences(library: str, numbers: Sequence[int]) -> dict[int, float]:
    noted = ctypes.CDLL(library).headwise_onnxruntime_difference
    noted.argtypes, noted.restype = [ctypes.c_int64], ctypes.c_double
    return {number: found for number in numbers if (found := noted(number)) >= 0}


class Runner(ProcessPoolExecutor):
    def __init__(self, path: Path, threads: int, entries: Mapping[str, str] | None = None) -> None:
        """`entries` are for the session's configuration."""
        from ...onnxruntime import library_path

        super().__init__(1, multiprocessing.get_context("spawn"))
        self._arguments = (path, library_path(), threads, entries or {})

    def run(self, feeds: Mapping[str, np.ndarray]) -> Outcome:
        try:
            return self.submit(_run, *self._arguments, feeds).result()
        except BrokenExecutor:
            raise RuntimeError("the process that ran the model died, perhaps for lack of memory") from None

    def block_differences(self, numbers: Sequence[int]) -> dict[int, float]:
        """What the runs of a model with its blocks side by side have noted, for those blocks that ran."""
        return self.submit(_block_differences, self._arguments[1], numbers).result()


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """On Linux it has no name in any folder, so nothing is left however this process ends."""
    if sys.platform == "linux":
        with tempfile.TemporaryFile() as file:
            yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "model.onnx")


@contextmanager
def running(model: "ir.Model", threads: int) -> Iterator[Runner]:
    """A runner of a model in memory. Its external weights are read where they are."""
    import onnx_ir as ir

    from ...onnxruntime._prepare import WEIGHTS_FOLDER
    from ...onnxruntime._weights import make_relative

    message = ir.to_proto(model)
    folder = make_relative(message)
    with _scratch_file() as path:
        path.write_bytes(message.SerializeToString())
        del message
        with Runner(path, threads, {WEIGHTS_FOLDER: str(folder)} if folder else None) as runner:
            yield runner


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


def _relative_difference(ours: Any, theirs: Any) -> float:
    if isinstance(theirs, list):  # A sequence of tensors.
        return difference(ours, theirs) if len(ours) == len(theirs) else np.inf
    if not (isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf"):
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    actual, expected = ours.astype(np.float64), theirs.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.linalg.norm(actual[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) + 1e-30)
    return np.inf if np.isnan(error) else float(error)


def differences(ours: Sequence[Any], theirs: Sequence[Any]) -> np.ndarray:
    """The relative one of each output. It is infinite if they differ in where they are finite."""
    return np.array([_relative_difference(*pair) for pair in zip(ours, theirs, strict=True)])


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return float(differences(ours, theirs).max(initial=0))
