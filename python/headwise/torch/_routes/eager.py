"""Plain tensors with any options, on any device. Python allocates the results, and goes around PyTorch's dispatcher."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..._engine.options import DIFFERENTIABLE, Options, arrays_of
from .. import _kernels
from .._tensors import seeded
from . import backward

_differentiable_options = attrgetter(*DIFFERENTIABLE)


def attend(q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None) -> Any:
    return _kernels.forward(q, k, v, seeded(options, q), rows, want_lse, False)[:2]


def record(q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None) -> Any:
    """`attend` with a node for autograd."""
    return _Eager.apply((seeded(options, q), rows, want_lse), q, k, v, *_differentiable_options(options))


class _Eager(torch.autograd.Function):
    """Autograd spends time on each argument, so it is shown only those that can have a gradient."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor | None, *_: Any) -> Any:
        options, rows, want_lse = rest
        output, lse, statistics = _kernels.forward(q, k, v, options, rows, want_lse, True)
        arrays = arrays_of(options)
        if options.seed is not None:
            arrays["seed"] = options.seed
        ctx.save_for_backward(q, k, v, rows, output, statistics, *arrays.values())
        ctx.names, ctx.options = tuple(arrays), options._replace(**dict.fromkeys(arrays)) if arrays else options
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, rows, output, statistics, *arrays = ctx.saved_tensors
        options = ctx.options._replace(**dict(zip(ctx.names, arrays, strict=True))) if arrays else ctx.options
        upstream = (output, statistics, *gradients)
        return None, *backward.gradients(q, k, v, options, rows, upstream, ctx.needs_input_grad[1:])
