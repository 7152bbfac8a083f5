"""ggml's quantized blocks in PyTorch's operations, to the same bytes and numbers as the engine's. One entry a kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._engine.blocks import BLOCK_SIZE, block_bytes


class Format(NamedTuple):
    #: From `[..., 32]` numbers in float32 to their blocks' bytes, and back.
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


def _divided(numbers: Tensor, scales: Tensor) -> Tensor:
    return numbers * scales.reciprocal().where(scales != 0, 0)


def _with_scales(scales: Tensor, integers: Tensor) -> Tensor:
    return torch.cat([scales.half().contiguous().view(torch.uint8), integers], -1)


def _scales_of(blocks: Tensor) -> Tensor:
    return blocks[..., :2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _encode_q8_0(numbers: Tensor) -> Tensor:
    # A GPU divides by a plain number through its reciprocal, which rounds otherwise.
    scales = numbers.abs().amax(-1, keepdim=True) / numbers.new_full((1,), 127)
    scaled = _divided(numbers, scales)
    whole = scaled.trunc()  # Halves round away from zero.
    integers = (whole + (2 * (scaled - whole)).trunc()).nan_to_num(0, 0, 0).to(torch.int8)
    return _with_scales(scales, integers.view(torch.uint8))


def _encode_q4_0(numbers: Tensor) -> Tensor:
    scales = (numbers.gather(-1, numbers.abs().argmax(-1, keepdim=True)) + 0.0) / -8
    low, high = (_divided(numbers, scales) + 8.5).nan_to_num(0, 0, 0).clamp(max=15).to(torch.uint8).chunk(2, -1)
    return _with_scales(scales, low | (high << 4))


FORMATS = {
    "q8_0": Format(_encode_q8_0, lambda x: _scales_of(x) * x[..., 2:].view(torch.int8)),
    "q4_0": Format(
        _encode_q4_0, lambda x: _scales_of(x) * (torch.cat([x[..., 2:] & 15, x[..., 2:] >> 4], -1).float() - 8)
    ),
}


def _format(kind: str) -> Format:
    if kind not in FORMATS:
        raise ValueError(f"kind is {kind!r}, which only the kernels have; here, expected one of {', '.join(FORMATS)}")
    return FORMATS[kind]


def quantized(x: Tensor, kind: str) -> Tensor:
    return _format(kind).encode(x.detach().float().unflatten(-1, (x.shape[-1] // BLOCK_SIZE, BLOCK_SIZE))).flatten(-2)


def dequantized(data: Any, kind: str | None) -> Any:
    """In float32. Without a kind, `data` is numbers already."""
    if kind is None or data is None:
        return data
    size = block_bytes(kind)
    return _format(kind).decode(data.unflatten(-1, (data.shape[-1] // size, size))).flatten(-2)
