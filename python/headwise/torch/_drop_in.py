"""Lets a program change in place, before the backward pass, whatever it could under PyTorch's own attention.

PyTorch's fused kernel saves its inputs and its output, as Headwise does, but a boolean mask only as a converted copy.
Its math path saves none of the caller's tensors. For the same reason those may come from inference mode.
"""

from typing import cast

import torch
from torch import Tensor

from .._engine.options import Options
from . import _dispatch
from ._tensors import needs_gradient


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd will keep a call's tensors. A compiler chooses for itself what to keep."""
    return needs_gradient(tensors) and not torch.compiler.is_dynamo_compiling()


def snapshot(x: Tensor, layout: torch.memory_format = torch.preserve_format) -> Tensor:
    """A copy. What was only broadcast stays so, unless each of its elements needs a gradient of its own."""
    if x.requires_grad or 0 not in x.stride():
        return x.clone(memory_format=layout)
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())].clone().expand(x.shape)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    is_fused: bool,
    layout: torch.memory_format = torch.preserve_format,
) -> Tensor:
    """`is_fused` says which path PyTorch would take. Copies of q, k and v, and so their gradients, get `layout`."""
    if (is_fused and options.mask is None) or not is_recorded(q, k, v, options.bias):
        return cast(Tensor, _dispatch.attend(q, k, v, options, False)[0])
    if options.mask is not None:
        options = options._replace(mask=snapshot(options.mask))
    if not is_fused:
        q, k, v = (snapshot(x, layout) for x in (q, k, v))
        options = options if options.bias is None else options._replace(bias=snapshot(options.bias))
    output: Tensor = _dispatch.attend(q, k, v, options, False)[0]
    return output if is_fused else output.clone()
