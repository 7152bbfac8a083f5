"""Hands a rewritten model to ONNX Runtime with few copies of its weights, and none on disk."""

import io
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

_LEAST_STREAMED_BYTES = 64 << 10


def _field_header(number: int, length: int) -> bytes:
    """What protobuf puts before a field of so many bytes: its number, and the length in groups of 7 bits."""
    header = bytearray([number << 3 | 2])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def _write(model: ir.Model, file: BinaryIO) -> None:
    """Serializing a whole message would hold its weights four times over.

    A parser merges messages that follow each other, so each large weight comes as a model with that one initializer.
    """
    large = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _LEAST_STREAMED_BYTES
    }
    for value in large:
        del model.graph.initializers[str(value.name)]
    try:
        file.write(ir.to_proto(model).SerializeToString())
    finally:
        for value in large:
            model.graph.register_initializer(value)
    for value, tensor in large.items():
        numbers = tensor.tobytes()
        start = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy()).SerializeToString()
        start += _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, len(numbers))
        for number in (onnx.GraphProto.INITIALIZER_FIELD_NUMBER, onnx.ModelProto.GRAPH_FIELD_NUMBER):
            start = _field_header(number, len(start) + len(numbers)) + start
        file.writelines((start, numbers))
    file.flush()


def hand_over(model: ir.Model, files: ExitStack) -> str | bytes:
    """For a model with its weights inside. Gives a path that lasts as long as `files`, or else bytes.

    ONNX Runtime copies bytes once more than a file, so on Linux it gets a file that is only memory.
    """
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        # A sandbox may forbid it or lack /proc, and a limit on the size of files counts for it too.
        with suppress(OSError), ExitStack() as attempt:
            file = attempt.enter_context(os.fdopen(os.memfd_create("headwise"), "wb"))
            path = Path(f"/proc/self/fd/{file.fileno()}")
            path.stat()
            _write(model, file)
            files.push(attempt.pop_all())
            return str(path)
    _write(model, buffer := io.BytesIO())
    return buffer.getvalue()
