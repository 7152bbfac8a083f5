"""Plain CPU tensors. In each pass the checks, the allocation and the kernel are one call of the extension."""

from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._engine import hooks
from ..._engine.options import Options
from .. import _compat, _kernels
from . import backward


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, want_lse: bool, rows: None) -> tuple[Tensor, None]:
    return _core.attend_directly(q, k, v, options, False), None


def record(q: Tensor, k: Tensor, v: Tensor, options: Options, want_lse: bool, rows: None) -> tuple[Tensor, None]:
    """`attend` with a node for autograd. There may be no array among the options."""
    return _apply(q, k, v, options), None


class _Direct(torch.autograd.Function):
    """Each line here costs a small call a hundredth of its time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        output, statistics = _core.attend_directly(q, k, v, options, True)
        ctx.save_for_backward(q, k, v, output, statistics)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, options, wanted = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        q, k, v, output, statistics = saved
        is_watched = torch.is_grad_enabled() or _compat.is_watched() or hooks.profiles
        if not (is_watched or backward.needs_float32(q, k, v, options)) and _core.are_plain(*saved, gradient):
            return _core.differentiate_directly(q, k, v, options, output, statistics, gradient, wanted)
        gradients = backward.gradients(q, k, v, options, None, (output, statistics, gradient, None), (*wanted, False))
        return *gradients[:3], None


_apply = _compat.unwrapped_apply(_Direct)
_core.prepare_direct_calls(torch, _kernels.empty_in_layout_of)
