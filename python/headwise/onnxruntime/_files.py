"""Models as files and as messages."""

import copy
import os
import zlib
from contextlib import ExitStack
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from .._engine.fallback import report_fallback
from .._io.files import StrPath, atomic_path
from ._rewrite import Report, rewrite
from ._weights import all_graphs, copy_weights, locate, read_in, weight_files

Source = StrPath | bytes | onnx.ModelProto


class CannotRewriteError(ValueError):
    """Why a whole model stays as it is, though it may be a valid one."""


def reason_for(error: Exception) -> str:
    """What a fallback warning says of a failure to rewrite."""
    if isinstance(error, CannotRewriteError):
        return str(error)
    return f"the model could not be rewritten ({type(error).__name__}: {str(error).strip()[:300]})"


def label_of(source: Source) -> str:
    """For a warning, which is given once for each text and so must tell models apart."""
    if isinstance(source, (str, os.PathLike)):
        return str(Path(source).absolute())
    if isinstance(source, bytes):
        checksum = zlib.crc32(source)
    else:  # The whole may be too large to serialize.
        checksum = 0
        for part in (*source.graph.node, *source.graph.initializer):
            checksum = zlib.crc32(part.SerializeToString(), checksum)
    return f"the model with the checksum {checksum:08x}"


def parse(source: Source) -> onnx.ModelProto:
    """A message of our own, with the external weights as the model names them."""
    name = "the model"
    if isinstance(source, (str, os.PathLike)):
        name, source = os.fspath(source), Path(source).read_bytes()
    elif isinstance(source, onnx.ModelProto):
        source = copy.deepcopy(source)
    if isinstance(source, bytes):
        try:
            source = onnx.load_model_from_string(source)
        except DecodeError:
            raise ValueError(f"{name} is not an ONNX model, or is cut short") from None
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(f"the model is a {type(source).__name__}; expected a path, bytes or an onnx.ModelProto")
    if not source.HasField("graph"):
        raise ValueError(f"{name} is not an ONNX model: it has no graph")
    return source


def read(source: Source) -> onnx.ModelProto:
    """A file's external weights are found, and stay on disk."""
    message = parse(source)
    file = Path(source) if isinstance(source, (str, os.PathLike)) else None
    locate(message, file.parent if file else None, file)
    return message


def editable(message: onnx.ModelProto) -> ir.Model:
    """It shares the message's tensors, and may rename them."""
    if any(graph.sparse_initializer for graph in all_graphs(message)):  # onnx_ir would drop them without a word.
        raise CannotRewriteError("the model has sparse weights, which Headwise cannot read")
    try:
        return ir.from_proto(message)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CannotRewriteError(f"Headwise cannot read the model: {str(cause).partition('. ')[0]}") from None


def load(source: Source) -> ir.Model:
    return editable(read(source))


def weights_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save(model: ir.Model, path: Path, mode: int | None = None) -> None:
    """Weights that were external go to one file beside it. `mode` is for files that do not exist yet."""
    message = ir.to_proto(model)
    with ExitStack() as drafts:
        draft = drafts.enter_context(atomic_path(path, mode=mode))
        if weight_files(message):
            with drafts.enter_context(atomic_path(weights_path(path), mode=mode)).open("wb") as file:
                copy_weights(message, file, weights_path(path).name)
        draft.write_bytes(message.SerializeToString())


def convert(model_or_path: Source, *, unpad: bool = False) -> onnx.ModelProto:
    """A copy of a model with Headwise's operator in the place of its attention.

    It runs in any session that has `library_path()` registered. As with `onnx.load`, a path's external weights are
    read in. A model that cannot be rewritten comes back as it is, with a `FallbackWarning`. With `unpad`, the
    copy also does no work on a batch's padding.
    """
    message = read(model_or_path)
    try:
        model = editable(message)
        report = rewrite(model, unpad=unpad)
        message = ir.to_proto(model)
    except Exception as error:
        report, message = Report(failure=reason_for(error)), read(model_or_path)
    read_in(message)
    for reason, outcome in report.fallbacks().items():
        report_fallback(reason, outcome=f"{outcome} in {label_of(model_or_path)}")
    return message
