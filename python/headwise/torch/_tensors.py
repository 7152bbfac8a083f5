"""Checks and converts a call's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engine import ndarrays
from .._engine.fallback import report_fallback
from .._engine.hosts import constant_when_compiled
from .._engine.options import Options, arrays_of
from .._engine.scalars import signed_seed

_NARROW_INTEGERS = (torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def check_input(name: str, array: Any, kind: str | None = None) -> Tensor:
    if not isinstance(array, Tensor):
        raise TypeError(f"{name} is a {type(array).__name__}; expected a PyTorch tensor, like the other inputs")
    if array.is_nested or array.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor; expected a dense one")
    return array if kind is None or array.stride(-1) == 1 else array.contiguous()


def check_same_types(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} has type {x.dtype}; expected {q.dtype}, the type of q".replace("torch.", ""))


def as_array(name: str, value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        if name == "alibi" and value.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi requires a gradient, which it cannot get; detach it, or learn it as a bias")
        return check_input(name, value).long() if value.dtype in _NARROW_INTEGERS else check_input(name, value)
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value, device=like.device)
    array = ndarrays.as_array(name, value, None)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    tensor = torch.as_tensor(array, device=like.device)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt, np.integer)) and not isinstance(value, bool)


def as_seed(seed: Any, like: Tensor) -> Tensor:
    if seed is None:  # Drawn on a GPU, it is a fresh one at each replay of a CUDA graph.
        return torch.randint(2**62, (), device=like.device if like.is_cuda else "cpu")
    if isinstance(seed, Tensor) and seed.dim() == 0 and seed.dtype in (torch.int64, torch.int32):
        return seed
    return torch.tensor(signed_seed(seed), device="cpu")


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    return like.new_empty(shape)


def tensors_of(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> list[Tensor]:
    return [q, k, *([] if v is None else [v]), *arrays_of(options).values()]


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    for x in tensors:  # `any` would take twice as long.
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return False


def seeded(options: Options, like: Tensor) -> Options:
    """A call with dropout and no seed may have any pattern. This settles on one."""
    return options._replace(seed=as_seed(None, like)) if options.dropout > 0 and options.seed is None else options


@constant_when_compiled  # PyTorch 2.10's compiler cannot trace it.
def has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocast(tensor: Any) -> Any:
    """Casts as PyTorch's attention does, if autocast is on."""
    if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        device = tensor.device.type
        if has_autocast(device) and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_tensors(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> None:
    """That the inputs are dense tensors, and that every array is on the device of q."""
    device = check_input("q", q).device
    check_input("k", k)
    if v is not None:
        check_input("v", v)
    for name, tensor in (("k", k), ("v", v), *arrays_of(options).items()):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected {'the CPU' if q.is_cpu else device}, like q")


@constant_when_compiled
def fall_back(reason: str) -> None:
    """`report_fallback` for code that a compiler may trace."""
    report_fallback(reason)
