"""Quantizes and dequantizes tensors: in the engine, or else in PyTorch's operations, to the same bytes."""

import torch
from torch import Tensor

from .. import _core
from .._engine.blocks import BLOCK_SIZE, shape_of_bytes, shape_of_numbers
from . import _compat, _device
from ._routes.composite import dequantized


def _engine_can_read(x: Tensor) -> bool:
    return x.is_cpu and _compat.is_plain_eager([x]) and not _device.is_fallback_forced()


def quantize(x: Tensor, kind: str) -> Tensor:
    if _engine_can_read(x):
        data = x.new_empty(shape_of_bytes(x.shape, kind), dtype=torch.uint8)
        _core.quantize(x, data, kind)
        return data
    blocks = x.detach().float().unflatten(-1, (x.shape[-1] // BLOCK_SIZE, BLOCK_SIZE))
    magnitudes = blocks.abs()
    if kind == "q8_0":
        # A GPU divides by a plain number through its reciprocal, which rounds otherwise.
        scales = magnitudes.amax(-1, keepdim=True) / blocks.new_full((1,), 127)
    else:
        scales = (blocks.gather(-1, magnitudes.argmax(-1, keepdim=True)) + 0.0) / -8
    scaled = blocks * scales.reciprocal().where(scales != 0, 0)
    if kind == "q8_0":
        whole = scaled.trunc()  # Halves round away from zero.
        integers = (whole + (2 * (scaled - whole)).trunc()).nan_to_num(0, 0, 0).to(torch.int8).view(torch.uint8)
    else:
        low, high = (scaled + 8.5).nan_to_num(0, 0, 0).clamp(max=15).to(torch.uint8).chunk(2, -1)
        integers = low | (high << 4)
    return torch.cat([scales.half().contiguous().view(torch.uint8), integers], -1).flatten(-2)


def dequantize(data: Tensor, kind: str) -> Tensor:
    if not _engine_can_read(data) or data.stride(-1) != 1:
        numbers: Tensor = dequantized(data, kind)
        return numbers
    numbers = data.new_empty(shape_of_numbers(data.shape, kind), dtype=torch.float32)
    _core.dequantize(data, numbers, kind)
    return numbers
