"""The one place that chooses how a call on tensors runs. docs/architecture.md has what each route costs.

- Direct: plain CPU tensors. In each pass, checks, allocation and kernel are one call of the extension.
- Eager: any other plain tensors, for which Python allocates the results.
- The operator: whatever a compiler, tracer, transform, profiler or tensor subclass must see.

The composite path takes their place where there is no kernel, or where Headwise's operator would be refused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _core
from .._engine import hooks
from .._engine.options import Options, arrays_of
from . import _autograd, _chunks, _composite, _device, _fused, _ops, _sharded, _tools, _vmap
from ._checks import check_call
from ._tensors import autocast, check_devices, check_input, fall_back, seeded
from ._version import TOO_OLD

_autograd.register()
_vmap.register()
_tools.register_operation_counts()


def _needs_standard_operators(tensors: Sequence[Tensor], has_kernels: bool) -> bool:
    """Whether Headwise's own operator would be refused, or would tie a program to Headwise for nothing."""
    if forward_ad._current_level >= 0 and (
        torch._C._are_functorch_transforms_active()
        or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    ):
        return True
    return _tools.is_exporting_to_onnx() or (_tools.is_exporting() and not has_kernels)


def attend(q: Any, k: Any, v: Any, options: Options, want_lse: bool, rows: Any = None) -> tuple[Any, Any]:
    if hooks.observers and v is not None and (observer := hooks.observer.get()):
        return observer.attend(attend, q, k, v, seeded(options, q), want_lse)
    autocasts = torch._C._is_any_autocast_enabled()
    is_plain = not (want_lse or autocasts or _autograd.is_watched() or _device.IS_EMULATED or TOO_OLD)
    if is_plain and options.seed is None and not options.dropout:
        output = _core.attend_directly(q, k, v, options, False)
        if output is True:
            return _autograd.record_directly(q, k, v, options), None
        if output is not None:
            return output, None

    check_input("q", q)
    check_input("k", k)
    if v is not None:
        check_input("v", v)
    if type(q) is not Tensor and _sharded.is_sharded(q):
        return _sharded.attend(attend, q, k, v, options, want_lse, rows)
    if autocasts or not q.is_cpu:  # That does not know of every kind of device.
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_devices(q, k, v, options)
    tensors = [q, k, *([] if v is None else [v]), *arrays_of(options).values()]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if reason := _device.lack_for_call(q, k, v, options):
        fall_back(reason)
    is_traced = _ops.is_traced() or forward_ad._current_level >= 0
    transforms = _tools.transforms() if is_traced else ()
    if is_traced and (_needs_standard_operators(tensors, not reason) or {"Grad", "Functionalize"} <= set(transforms)):
        check_call(q, k, v, options, rows)
        is_exported = _tools.is_exporting_to_onnx() or _tools.is_exporting()
        return _composite.attend(q, k, v, options if is_exported else seeded(options, q), want_lse, rows)
    if reason and not transforms and _fused.can_express(q, k, v, options, want_lse):
        check_call(q, k, v, options, None)
        return _fused.attend(q, k, v, options, needs_gradient), None

    options = seeded(options, q)
    if _ops.is_plain_eager(tensors):
        return _autograd.attend_eagerly(q, k, v, options, rows, want_lse, needs_gradient)
    # Under vmap a tensor does not show that it needs a gradient.
    want_statistics = needs_gradient or (bool(transforms) and torch.is_grad_enabled())
    output, lse, _ = _ops.attention(*_ops.forward_arguments(q, k, v, options, rows, want_lse, want_statistics))
    return output, lse if want_lse else None


def attend_through_weights(
    q: Tensor, k: Tensor, v: Tensor, options: Options, route: Any = attend
) -> tuple[Tensor, Tensor]:
    """The output and the weights. Under autograd the weights lie on the path to the output, to have a gradient."""
    options = seeded(options, q)
    weights = route(q, k, None, options, False)[0]
    if not weights.requires_grad:
        return route(q, k, v, options, False)[0], weights
    output = _chunks.times(weights, _composite.dequantized(v, options.value_kind).to(weights.dtype))
    if hooks.observers and (observer := hooks.observer.get()):
        output = observer.attend(lambda *_: (output, None), q, k, v, options, False)[0]
    return output, weights
