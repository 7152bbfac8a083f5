"""Quantizes and dequantizes tensors: in the engine, or else in PyTorch's operations, to the same bytes."""

import torch
from torch import Tensor

from .. import _core
from .._engine.blocks import shape_of_bytes, shape_of_numbers
from . import _compat, _device
from ._routes.composite.formats import dequantized, quantized


def _engine_can_read(x: Tensor) -> bool:
    return x.is_cpu and _compat.is_plain_eager([x]) and not _device.is_fallback_forced()


def quantize(x: Tensor, kind: str) -> Tensor:
    if not _engine_can_read(x):
        return quantized(x, kind)
    data = x.new_empty(shape_of_bytes(x.shape, kind), dtype=torch.uint8)
    _core.quantize(x, data, kind)
    return data


def dequantize(data: Tensor, kind: str) -> Tensor:
    if not _engine_can_read(data) or data.stride(-1) != 1:
        numbers: Tensor = dequantized(data, kind)
        return numbers
    numbers = data.new_empty(shape_of_numbers(data.shape, kind), dtype=torch.float32)
    _core.dequantize(data, numbers, kind)
    return numbers
