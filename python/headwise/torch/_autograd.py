"""Attention's derivatives: for the operators, and for eager calls that go around the dispatcher."""

from collections.abc import Callable, Container, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction

from .. import _core
from .._engine import hooks
from .._engine.options import DIFFERENTIABLE, Options, arrays_of
from . import _composite, _kernels, _ops
from ._stock import has_fused_operator

_FEW_ROWS = 2048
_differentiable_options = attrgetter(*DIFFERENTIABLE)


def is_watched() -> bool:
    """Whether a tracer or a profiler must see a call."""
    return _ops.is_traced() or forward_ad._current_level >= 0 or profiler._is_profiler_enabled or bool(hooks.profiles)


def _needs_float32(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> bool:
    """Whether the backward pass of a 16-bit call must not take dO·O from the rounded output.

    That rounding is most of the gradients' error where a row's weight lies on one key, or the values share an offset.
    PyTorch's fused kernel has the same error, to within chance, which evens out over many rows. Its math path has not.
    """
    if q.dtype.itemsize > 2 or v is None or not q.is_cpu or options.query_starts is not None:
        return False
    has_one_key_head = k.dim() > 2 and k.shape[-3] == 1  # PyTorch may have been asked to broadcast it.
    masks = (options.mask, options.bias)
    is_fused = all(has_fused_operator(q, k, v, mask, options.dropout, not has_one_key_head) for mask in masks)
    return not is_fused or q.shape[0] * q.shape[1] * q.shape[2] < _FEW_ROWS


def _in_float32(call: Sequence[Any]) -> tuple[Sequence[Any], Tensor, Tensor]:
    """The call on float32 inputs, with its output and statistics."""
    *inputs, options, rows = call
    q, k, v = (x.float() if x.is_floating_point() and x.dtype.itemsize == 2 else x for x in inputs)
    with torch.no_grad():
        if _ops.is_plain_eager((q, k, v, *arrays_of(options).values())):
            output, _, statistics = _kernels.forward(q, k, v, options, rows, False, True)
        else:
            output, _, statistics = _ops.attention(*_ops.forward_arguments(q, k, v, options, rows, False, True))
    assert statistics is not None
    return (q, k, v, options, rows), output, statistics


def _gradients(call: Sequence[Any], upstream: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """For `_ops.GRADIENTS`. `call` is as `_ops.call_of` gives it, and `upstream` is `_ops.UPSTREAM`."""
    q, k, v, options, rows = call
    output, statistics, output_gradient, lse_gradient = upstream
    if output_gradient is None:
        output_gradient = torch.zeros_like(output)
    if forward_ad._current_level >= 0:
        return _composite.gradients(q, k, v, options, rows, output_gradient, lse_gradient, wanted)
    if _needs_float32(q, k, v, options):  # Autograd rounds each gradient to its input's type.
        (q, k, v, *_), output, statistics = _in_float32(call)
    upstream = (output, statistics, output_gradient, lse_gradient)
    if not torch.is_grad_enabled() and _ops.is_plain_eager((q, k, v, rows, *arrays_of(options).values(), *upstream)):
        return _kernels.backward(q, k, v, options, rows, upstream, wanted)
    gradients = _ops.attention_backward(*_ops.backward_arguments(q, k, v, options, rows, upstream, wanted))
    return [gradient if is_wanted else None for is_wanted, gradient in zip(wanted, gradients, strict=True)]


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
        return None, *_gradients((q, k, v, options, rows), (output, statistics, *gradients), ctx.needs_input_grad[1:])


class _Direct(torch.autograd.Function):
    """For a direct call with no array among its options. Each line here costs a small call a hundredth of its time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        output, statistics = _core.attend_directly(q, k, v, options, True)
        ctx.save_for_backward(q, k, v, output, statistics)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, statistics = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if not (torch.is_grad_enabled() or is_watched() or _needs_float32(q, k, v, ctx.options)) and (
            gradients := _core.differentiate_directly(q, k, v, ctx.options, output, statistics, gradient, wanted)
        ):
            return gradients
        return *_gradients((q, k, v, ctx.options, None), (output, statistics, gradient, None), (*wanted, False))[
            :3
        ], None


#: What `apply` adds is for the wrappers of `torch.func`, which a direct call does not have.
record_directly = super(torch.autograd.Function, _Direct).apply


def attend_eagerly(
    q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None, want_lse: bool, needs_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    if not needs_gradient:
        return _kernels.forward(q, k, v, options, rows, want_lse, False)[:2]
    rest = (options, rows, want_lse)
    results: tuple[Tensor, Tensor | None] = _Eager.apply(rest, q, k, v, *_differentiable_options(options))
    return results


def _first(named: Mapping[str, Any], needed: Container[str], gradients: Sequence[Any]) -> Mapping[str, Tensor | None]:
    call = _ops.call_of(named)
    statistics = named["statistics"]
    if not named["want_statistics"]:  # A graph that was exported for inference, and is being trained after all.
        with torch.no_grad():
            statistics = _ops.attention(*_ops.forward_arguments(*call, False, True))[2]
    upstream = (named["output"], statistics, gradients[0], gradients[1] if named["want_lse"] else None)
    wanted = [name in needed for name in _ops.GRADIENTS]
    return dict(zip(_ops.GRADIENTS, _gradients(call, upstream, wanted), strict=True))


def _second(
    named: Mapping[str, Any], _needed: Container[str], cotangents: Sequence[Any]
) -> Mapping[str, Tensor | None]:
    """The saved output gets no gradient: the composite path computes it again, and so counts its share already."""
    *_, options, rows = _ops.call_of(named)
    names = (*_ops.GRADIENTS, "output_gradient", "lse_gradient")
    real = [x if is_wanted else None for x, is_wanted in zip(cotangents, named["wanted"], strict=True)]
    return dict(
        zip(names, _composite.second_gradients([named[name] for name in names], options, rows, real), strict=True)
    )


def _register(operator: Any, names: Sequence[str], differentiate: Callable[..., Mapping[str, Any]]) -> None:
    """`torch.func` refuses what `torch.library.register_autograd` makes. This records one level of it at a time, as
    PyTorch's own operators do."""

    def redispatch(keys: Any, arguments: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    class Attention(_SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
            with torch.enable_grad():  # For the levels outside this one.
                results = redispatch(keys, arguments)
            named = _ops.bind(names, arguments)
            if operator is _ops.attention:
                named["output"], lse, named["statistics"] = results
                ctx.mark_non_differentiable(named["statistics"], *(() if named["want_lse"] else (lse,)))
            ctx.tensors = [name for name, x in named.items() if isinstance(x, Tensor)]
            ctx.save_for_backward(*(named.pop(name) for name in ctx.tensors))
            ctx.others = named
            ctx.set_materialize_grads(False)
            return results

        @staticmethod
        def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
            named = ctx.others | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
            needs = dict(zip(names, ctx.needs_input_grad[1:], strict=False))
            gradients = differentiate(named, {name for name in needs if needs[name]}, upstream)
            return None, *(gradients.get(name) for name in needs)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return redispatch(keys, arguments)
        with enable_single_level_autograd_function():
            return Attention.apply(keys, *arguments)  # type: ignore[attr-defined]

    _ops.library.impl(operator, kernel, "Autograd", with_keyset=True)


def register() -> None:
    _register(_ops.attention, _ops.FORWARD, _first)
    _register(_ops.attention_backward, _ops.BACKWARD, _second)
