"""Hands a rewritten model to ONNX Runtime with few copies of its weights, and none on disk.

Serializing a whole message would hold its weights four times over. So the large ones are copied from the original as
they lie there. A parser merges messages that follow each other, so each comes as a model with that one initializer.
"""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

_LEAST_COPIED_BYTES, _CHUNK_BYTES = 64 << 10, 1 << 20
_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
#: Of protobuf's kinds of field: a number, one with a length, and the two of fixed sizes.
_NUMBER, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True)
class Outline:
    #: The rewritten model without its large weights.
    model: bytes
    #: Where those lie in the original.
    weights: Sequence[range]


def _field_header(number: int, length: int) -> bytes:
    """What protobuf puts before a field of so many bytes: its number, and the length in groups of 7 bits."""
    header = bytearray([number << 3 | _DELIMITED])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def _read_number(file: BinaryIO) -> int:
    number = shift = 0
    while (byte := file.read(1)[0]) > 0x7F:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def _fields(file: BinaryIO, message: range, wanted: int) -> Iterator[range]:
    """Where the fields of one number lie, in a message that protobuf has parsed already."""
    place = message.start
    while place < message.stop:
        file.seek(place)
        number, kind = divmod(_read_number(file), 8)
        length = _read_number(file) if kind in (_NUMBER, _DELIMITED) else _FIXED_BYTES[kind]
        place = file.tell() + (0 if kind == _NUMBER else length)
        if (number, kind) == (wanted, _DELIMITED):
            yield range(place - length, place)


def outline_of(model: ir.Model, message: onnx.ModelProto, original: BinaryIO) -> Outline:
    """For a model with its weights inside, which was read from `message` and that from `original`. It loses them."""
    graphs = _fields(original, range(original.seek(0, io.SEEK_END)), _GRAPH)
    places = [place for graph in graphs for place in _fields(original, graph, _INITIALIZER)]
    weights = []
    for name, place in dict(zip((tensor.name for tensor in message.graph.initializer), places, strict=True)).items():
        value = model.graph.initializers.get(name)
        # A lazy one has its numbers from the session's options.
        if value is not None and len(place) >= _LEAST_COPIED_BYTES and not isinstance(value.const_value, ir.LazyTensor):
            del model.graph.initializers[name]
            weights.append(place)
    return Outline(ir.to_proto(model).SerializeToString(), weights)


def _write(outline: Outline, original: BinaryIO, file: BinaryIO) -> None:
    file.write(outline.model)
    for place in outline.weights:
        header = _field_header(_INITIALIZER, len(place))
        file.write(_field_header(_GRAPH, len(header) + len(place)) + header)
        original.seek(place.start)
        for start in place[::_CHUNK_BYTES]:
            file.write(original.read(min(_CHUNK_BYTES, place.stop - start)))
    file.flush()


def hand_over(outline: Outline, original: BinaryIO, files: ExitStack) -> str | bytes:
    """Gives a path that lasts as long as `files`, or else bytes.

    ONNX Runtime copies bytes once more than a file, so on Linux it gets a file that is only memory.
    """
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        # A sandbox may forbid it or lack /proc, and a limit on the size of files counts for it too.
        with suppress(OSError), ExitStack() as attempt:
            file = attempt.enter_context(os.fdopen(os.memfd_create("headwise"), "wb"))
            path = Path(f"/proc/self/fd/{file.fileno()}")
            path.stat()
            _write(outline, original, file)
            files.push(attempt.pop_all())
            return str(path)
    _write(outline, original, buffer := io.BytesIO())
    return buffer.getvalue()
