"""The one place that chooses how a call on tensors runs. docs/architecture.md describes the routes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _core
from .._engine import hooks
from .._engine.fallback import is_strict
from .._engine.options import Options
from . import _compat, _device, _flops, _sharded, _vmap
from ._routes import composite, direct, eager, host, operator
from ._routes.composite import chunks, formats
from ._tensors import autocast, check_tensors, fall_back, needs_gradient, seeded, tensors_of

_vmap.register()
_flops.register()


def choose_route(q: Any, k: Any, v: Any, options: Options, want_lse: bool) -> tuple[Callable[..., Any], str, bool]:
    """The function that runs a call, the reason for it, and whether that is a fallback, which the user is told of.

    A route's `attend` only computes, and its `record` also adds a node to autograd's graph.
    """
    # Whether a tracer, a transform, a dispatch mode or the profiler is on, which must see the call as an operator.
    is_watched = _compat.is_watched()
    if not (is_watched or want_lse or options.dropout or hooks.profiles or _device.IS_EMULATED):
        is_plain, has_arrays, is_trained = _core.describe_call(q, k, v, options, torch.is_grad_enabled())
        if is_plain and options.seed is None and options.query_starts is None and not _core.is_fallback_forced():
            if not is_trained:
                return direct.attend, "the tensors are plain, and on the CPU", False
            if not has_arrays:
                return direct.record, "the tensors are plain, on the CPU, and no option is an array", False

    check_tensors(q, k, v, options)
    tensors, no_kernel = tensors_of(q, k, v, options), _device.unsupported_reason(q, k, v, options)
    is_fallback, transforms = no_kernel is not None, _compat.transforms() if is_watched else ()
    if is_watched:
        if changed := _compat.UNSUPPORTED or (_compat.SINGLE_LEVEL.unsupported_reason() if transforms else None):
            return composite.checked_attend, changed, True
        if _compat.is_exporting_to_onnx() or (no_kernel and _compat.is_exporting()):
            return composite.checked_attend, no_kernel or "the exported program must run without Headwise", is_fallback
        has_tangent = _compat.has_forward_derivatives() and (
            transforms or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
        )
        if has_tangent or ("Grad" in transforms and "Functionalize" in transforms):
            return composite.checked_attend, no_kernel or "the operator has no such derivative", is_fallback
    fits_host = is_fallback and not transforms and host.can_express(q, k, v, options, want_lse)
    if no_kernel and fits_host and not _compat.ATTENTION.unsupported_reason():
        return host.attend, no_kernel, True
    if _compat.is_plain_eager(tensors):
        return eager.record if needs_gradient(tensors) else eager.attend, no_kernel or "nothing is tracing", is_fallback
    return operator.attend, no_kernel or "a tracer, a profiler or a tensor subclass must see the call", is_fallback


def attend(q: Any, k: Any, v: Any, options: Options, want_lse: bool, rows: Any = None) -> tuple[Any, Any]:
    """`Framework.attend`. A capture and a DTensor each come back here, with a call that then gets its route."""
    if hooks.observers and v is not None and (observer := hooks.observer.get()):
        return observer.attend(attend, q, k, v, seeded(options, q), want_lse)
    if type(q) is not Tensor and _sharded.is_sharded(q):
        return _sharded.attend(attend, q, k, v, options, want_lse, rows)
    if _compat.may_autocast() or not q.is_cpu:
        q, k, v = autocast(q), autocast(k), autocast(v)
    route, reason, is_fallback = choose_route(q, k, v, options, want_lse)
    if is_fallback:
        fall_back(reason)
    results: tuple[Any, Any] = route(q, k, v, options, want_lse, rows)
    return results


def attend_through_weights(
    q: Tensor, k: Tensor, v: Tensor, options: Options, route: Any = attend
) -> tuple[Tensor, Tensor]:
    """The output and the weights. Under autograd the weights lie on the path to the output, to have a gradient."""
    options = seeded(options, q)
    weights = route(q, k, None, options, False)[0]
    if not weights.requires_grad:
        return route(q, k, v, options, False)[0], weights
    output = chunks.times(weights, formats.dequantized(v, options.value_kind).to(weights.dtype))
    if hooks.observers and (observer := hooks.observer.get()):
        output = observer.attend(lambda *_: (output, None), q, k, v, options, False)[0]
    return output, weights


def unsupported_reason(q: Tensor, v: Tensor | None) -> str | None:
    """Why a call that PyTorch itself accepts is beyond the contract. A drop-in leaves it to its host."""
    if q.is_nested:
        return "the tensors are nested"
    shape = q.shape
    if len(shape) > _core.MAX_RANK:
        return f"the tensors have more than {_core.MAX_RANK} dimensions"
    if len(shape) > 1 and v is not None and v.dim() > 1 and max(shape[-1], v.shape[-1]) > _core.MAX_HEAD_SIZE:
        return f"the head size is over {_core.MAX_HEAD_SIZE}"
    return None


def reason_to_decline(q: Tensor, k: Tensor, v: Tensor, is_trained: bool, is_fused: bool = True) -> str | None:
    """Why the switch leaves a call to PyTorch: it is unsupported, or slower here.

    `is_fused` says that PyTorch has a fused kernel for it. Its other path is always slower.
    """
    if reason := unsupported_reason(q, v) or _device.unsupported_reason(q):
        return reason
    reason = _when_slower(q, k, is_trained) if is_fused else None
    return None if reason is None or is_strict() else f"PyTorch is faster {reason}"


def _when_slower(q: Tensor, k: Tensor, is_trained: bool) -> str | None:
    """docs/speed.md has the measurements. Tiny calls are left out on purpose: handing one back costs more still."""
    queries, size = q.shape[-2:]
    if q.dtype.itemsize == 2:
        return None
    if q.dim() > 2 and q.shape[-3] != k.shape[-3] and queries < 32:  # It reads shared keys again for each head.
        return None
    return "on heads of size 384 and more" if size >= 384 and (is_trained or queries >= 32) else None
