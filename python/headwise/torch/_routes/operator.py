"""Whatever a compiler, tracer, transform, profiler or tensor subclass must see: the operators and their derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine.options import Options
from .. import _compat, _ops
from .._tensors import needs_gradient, seeded, tensors_of
from . import backward, composite


def attend(q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool, rows: Tensor | None) -> Any:
    # Under vmap a tensor does not show that it needs a gradient.
    may_be_trained = bool(_compat.transforms()) and torch.is_grad_enabled()
    is_trained = may_be_trained or needs_gradient(tensors_of(q, k, v, options))
    output, lse, _ = _ops.attention(*_ops.arguments(q, k, v, seeded(options, q), rows, want_lse, is_trained))
    return output, lse if want_lse else None


def _save(ctx: Any, named: dict[str, Any]) -> None:
    ctx.tensors = [name for name, x in named.items() if isinstance(x, Tensor)]
    ctx.save_for_backward(*(named.pop(name) for name in ctx.tensors))
    ctx.others = named
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> dict[str, Any]:
    return {**ctx.others, **dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))}


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    named = _ops.bind(_ops.FORWARD, inputs)
    named["output"], lse, named["statistics"] = output
    ctx.mark_non_differentiable(named["statistics"], *(() if named["want_lse"] else (lse,)))
    _save(ctx, named)


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, _ops.bind(_ops.BACKWARD, inputs))


def _first_derivative(ctx: Any, output_gradient: Any, lse_gradient: Any, _: Any) -> tuple[Tensor | None, ...]:
    named, needs = _saved(ctx), dict(zip(_ops.FORWARD, ctx.needs_input_grad, strict=False))
    call = _ops.call_of(named)
    # A graph that was exported for inference has no statistics, and may be trained after all.
    statistics = named["statistics"] if named["want_statistics"] else backward.forward_again(*call)[1]
    upstream = (named["output"], statistics, output_gradient, lse_gradient if named["want_lse"] else None)
    gradients = backward.gradients(*call, upstream, [needs.get(name, False) for name in _ops.GRADIENTS])
    return tuple(map(dict(zip(_ops.GRADIENTS, gradients, strict=True)).get, needs))


def _second_derivative(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
    """The saved output gets no gradient: the composite route computes it again, and so counts its share already."""
    named, names = _saved(ctx), (*_ops.GRADIENTS, "output_gradient", "lse_gradient")
    real = [x if is_wanted else None for x, is_wanted in zip(cotangents, named["wanted"], strict=True)]
    gradients = composite.second_gradients([named[name] for name in names], *_ops.call_of(named)[3:], real)
    return tuple(map(dict(zip(names, gradients, strict=True)).get, _ops.BACKWARD[: len(ctx.needs_input_grad)]))


_compat.register_autograd(_ops.attention, _first_derivative, _save_forward, _ops.library)
_compat.register_autograd(_ops.attention_backward, _second_derivative, _save_backward, _ops.library)
