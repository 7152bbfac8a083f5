"""Sessions as jobs, each in a process of its own."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._engine.runtime import get_num_threads
from ..compare.runner import Job, Runner

if TYPE_CHECKING:  # A runner's process imports this file, and its peak memory is to be the session's.
    import onnx_ir as ir

Feeds = dict[str, np.ndarray]


def _at_real_tokens(output: Any, mask: np.ndarray) -> Any:
    rows, length = mask.shape
    if not (isinstance(output, np.ndarray) and output.shape[:1] == (rows,) and length in output.shape[1:]):
        return output
    return np.moveaxis(output, output.shape.index(length, 1), 1)[mask != 0]


def at_real_tokens(outputs: Sequence[Any], mask: np.ndarray | None) -> list[Any]:
    """Of each output that has a result for each position of the batch."""
    return [output if mask is None else _at_real_tokens(output, mask) for output in outputs]


class SessionJob(Job):
    """Runs batches. If it knows the name of their mask, only the real tokens' results count."""

    def __init__(self, session: Any, mask: str | None) -> None:
        self._session, self._mask = session, mask or ""

    def run(self, *batches: Feeds) -> list[Any]:
        return [(self._session.run(None, feeds), feeds.get(self._mask)) for feeds in batches]

    def comparable(self, results: list[Any]) -> list[Any]:
        return [output for result in results for output in at_real_tokens(*result)]


def _options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def _open_file(path: Path, library: str, threads: int, entries: Mapping[str, str], mask: str | None) -> Job:
    import onnxruntime

    options = _options(threads)
    options.register_custom_ops_library(library)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    # Older releases look in another folder for the weights only if the model comes as bytes.
    source = path.read_bytes() if entries else path
    return SessionJob(onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]), mask)


def _open_with_headwise(path: Path, threads: int, mask: str | None) -> Job:
    from ...onnxruntime import InferenceSession

    session = InferenceSession(path, _options(threads), ["CPUExecutionProvider"], unpad=mask is not None)
    job = SessionJob(session, mask)
    job.is_unpadded = session._headwise.report.is_unpadded
    return job


def file_runner(path: Path, mask: str | None = None, entries: Mapping[str, str] | None = None) -> Runner:
    """A stock session on a file as it is, which may have our operators. `entries` are for its configuration."""
    from ...onnxruntime import library_path

    return Runner(partial(_open_file, path, library_path(), get_num_threads(), entries or {}, mask))


def rewriting_runner(path: Path, mask: str | None) -> Runner:
    """Headwise's session, which also leaves out the padding if the model has a mask."""
    return Runner(partial(_open_with_headwise, path, get_num_threads(), mask))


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
def running(model: "ir.Model", mask: str | None = None) -> Iterator[Runner]:
    """A runner of a model in memory. Its external weights are read where they are."""
    import onnx_ir as ir

    from ...onnxruntime._prepare import WEIGHTS_FOLDER
    from ...onnxruntime._weights import make_relative

    message = ir.to_proto(model)
    folder = make_relative(message)
    with _scratch_file() as path:
        path.write_bytes(message.SerializeToString())
        del message
        with file_runner(path, mask, {WEIGHTS_FOLDER: str(folder)} if folder else None) as runner:
            yield runner


def _noted_differences(library: str, numbers: Sequence[int]) -> dict[int, float]:
    noted = ctypes.CDLL(library).headwise_onnxruntime_difference
    noted.argtypes, noted.restype = [ctypes.c_int64], ctypes.c_double
    return {number: found for number in numbers if (found := noted(number)) >= 0}


def block_differences(runner: Runner, numbers: Sequence[int]) -> dict[int, float]:
    """What the runs of a model with its blocks side by side have noted, for those blocks that ran."""
    from ...onnxruntime import library_path

    return runner.submit(_noted_differences, library_path(), numbers).result()
