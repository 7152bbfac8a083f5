"""Weights that lie in files beside a model.

While a model is being rewritten, each such tensor's location is the real, absolute path of its file. One that is still
relative is not ours to read: its numbers come from a session's options, or nobody has said where its folder is.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

_ALIGNMENT = 64


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs and functions too."""

    def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            yield node
            for graph in _subgraphs(node):
                yield from within(graph.node)

    for body in (model.graph, *model.functions):
        yield from within(body.node)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [setting.g for setting in node.attribute if setting.type == onnx.AttributeProto.GRAPH]


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in _subgraphs(node))]


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = [tensor for graph in all_graphs(model) for tensor in graph.initializer]
    tensors += [setting.t for node in all_nodes(model) for setting in node.attribute if setting.HasField("t")]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def location_of(tensor: onnx.TensorProto) -> str:
    return next((str(entry.value) for entry in tensor.external_data if entry.key == "location"), "")


def _set_entries(tensor: onnx.TensorProto, **changes: object) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data} | changes
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def locate(
    model: onnx.ModelProto,
    folder: Path | None,
    file: Path | None,
    is_supplied: Callable[[str, str], bool] | None = None,
) -> None:
    """Makes the locations absolute, but for those tensors of which `is_supplied(name, location)`.

    A model must not name just any file of the machine, so ONNX Runtime's rule holds here too: links followed, weights
    lie under `folder`, or under the folder where the model's own `file` really is. The Hugging Face cache needs the
    second, since all its files are links into one folder of blobs.
    """
    allowed = [*([folder.resolve()] if folder else ()), *([file.resolve().parent] if file else ())]
    found: dict[str, Path] = {}
    for tensor in external_tensors(model):
        location = location_of(tensor)
        if Path(location).anchor:
            raise ValueError(f"{file or 'the model'} names its weights by an absolute path, {location}")
        if folder is None or (is_supplied and is_supplied(tensor.name, location)):
            continue
        if location not in found:
            found[location] = (folder / location).resolve()
            if not any(found[location].is_relative_to(root) for root in allowed):
                raise ValueError(f"{file or 'the model'} keeps weights outside its folder, in {found[location]}")
            if not found[location].is_file():
                raise ValueError(f"{file or 'the model'} keeps weights in {folder / location}, which is not there")
        _set_entries(tensor, location=found[location])


def _located(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in external_tensors(model) if Path(location_of(tensor)).is_absolute()]


def weight_files(model: onnx.ModelProto) -> set[Path]:
    return {Path(location) for location in set(map(location_of, _located(model)))}


def make_relative(model: onnx.ModelProto, preferred: Path | None = None) -> Path | None:
    """Undoes `locate`, since ONNX Runtime takes no absolute location. Gives the folder that they then start from."""
    files = weight_files(model)
    if not files:
        return None
    folder = Path(os.path.commonpath([file.parent for file in files]))
    if preferred is not None and folder.is_relative_to(preferred):
        folder = preferred
    for tensor in _located(model):
        _set_entries(tensor, location=Path(location_of(tensor)).relative_to(folder).as_posix())
    return folder


def read_in(model: onnx.ModelProto) -> None:
    for tensor in _located(model):
        stored = ir.serde.deserialize_tensor(tensor)
        numbers = stored.tobytes()
        if len(numbers) < stored.nbytes:
            raise ValueError(f"{location_of(tensor)} is cut short")
        tensor.raw_data, tensor.data_location = numbers, onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def copy_weights(model: onnx.ModelProto, file: BinaryIO, name: str) -> None:
    """Copies the external weights into one file, which the model will know by `name`.

    What was inside the model stays there: shape inference must be able to read a Split's sizes, for example.
    """
    for tensor in _located(model):
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset, stored = file.tell(), ir.serde.deserialize_tensor(tensor)
        assert isinstance(stored, ir.ExternalTensor)
        stored.tofile(file)
        _set_entries(tensor, location=name, offset=offset, length=file.tell() - offset)
