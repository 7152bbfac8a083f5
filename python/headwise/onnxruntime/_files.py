"""Models as files and as messages, with their external weights."""

import copy
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from .._engine.fallback import report_fallback
from .._io.files import StrPath, check_writable
from ._rewrite import Report, rewrite

Source = StrPath | bytes | onnx.ModelProto


def load(source: Source) -> ir.Model:
    """External weights stay on disk."""
    is_path = isinstance(source, (str, os.PathLike))
    name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"
    if isinstance(source, (str, os.PathLike)):
        source = Path(source).read_bytes()
    elif isinstance(source, onnx.ModelProto):
        source = copy.deepcopy(source)  # onnx_ir renames the tensors of the message that it is given.
    if isinstance(source, bytes):
        try:
            source = onnx.load_model_from_string(source)
        except DecodeError:
            raise ValueError(f"{name} is not an ONNX model, or is cut short") from None
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(f"the model is a {type(source).__name__}; expected a path, bytes or an onnx.ModelProto")
    if not source.HasField("graph"):
        raise ValueError(f"{name} is not an ONNX model: it has no graph")
    try:
        model = ir.from_proto(source)
    except ir.serde.SerdeError as error:
        raise ValueError(f"{name} is not a valid ONNX model: {error.__cause__ or error}") from None
    if is_path:
        for tensor in external_tensors(model):
            tensor.base_dir = Path(name).parent
    return model


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    settings = (setting for node in model.graph.all_nodes() for setting in node.attributes.values())
    tensors += [setting.value for setting in settings if setting.type == ir.AttributeType.TENSOR]
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def weights_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def check_destination(model: ir.Model, source: Path, path: Path) -> None:
    inputs = {source, *(Path(tensor.path) for tensor in external_tensors(model))}
    for missing in sorted(file for file in inputs if not file.is_file()):
        raise ValueError(f"{source} keeps weights in {missing}, which is not there")
    for output in [path] if len(inputs) == 1 else [path, weights_path(path)]:
        check_writable(output, *inputs)


def save(model: ir.Model, path: Path) -> None:
    """Weights that were external go to one file beside it."""
    data = weights_path(path).name if external_tensors(model) else None
    ir.save(model, path, format="protobuf", external_data=data, convert_attributes=data is not None)


def warn_of_leftovers(report: Report) -> None:
    for reason in report.left:
        report_fallback(f"an attention block stays with ONNX Runtime, since {reason}")
    if not (report.rewritten or report.present or report.left):
        report_fallback("this ONNX model has no attention that Headwise can find")


def convert(model_or_path: Source) -> onnx.ModelProto:
    """A copy of a model with Headwise's operator in the place of its attention.

    It runs in any session that has `library_path()` registered. As with `onnx.load`, a path's external weights are
    read in.
    """
    model = load(model_or_path)
    warn_of_leftovers(rewrite(model))
    converted = ir.to_proto(model)
    if isinstance(model_or_path, (str, os.PathLike)):
        onnx.load_external_data_for_model(converted, str(Path(model_or_path).parent))
    return converted
