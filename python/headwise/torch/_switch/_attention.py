"""`aten::scaled_dot_product_attention`, and the fused CPU operators that PyTorch turns it into.

An eager call is taken whole. A compiler, transform or tensor subclass gets PyTorch's own operators, so a traced program
does not depend on Headwise, and follows the switch each time it runs.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled
from torch.compiler import config

from ..._engine.fallback import unknown_reason
from ..._engine.options import Options
from .. import _compat, _drop_in, _kernels
from .._dispatch import reason_to_decline
from .._routes.host import has_fused_operator
from . import _state
from ._choice import FLOATS, declined, is_bypassed, replace_kernel

_CACHE_TAG = "+headwise"


def _is_plainly_valid(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, shares_heads: bool) -> bool:
    """Leaves out what Headwise would accept and PyTorch may refuse. The engine checks the rest."""
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOATS):
        return False
    if min(q.dim(), k.dim(), v.dim()) < 3 and (shares_heads or not q.dim() == k.dim() == v.dim() == 2):
        return False
    if q.dim() > 2 and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        is_broadcast = all(x.shape[-3] in (1, q.shape[-3]) for x in (k, v))
        if not (is_broadcast or (shares_heads and q.shape[-3] > 1)):
            return False
    if mask is None:
        return True
    has_usual_type = mask.dtype in (torch.bool, torch.float32, q.dtype)
    return has_usual_type and not causal and 2 <= mask.dim() <= max(q.dim(), k.dim())


def _tag_compiler_cache(is_on: bool) -> None:
    """Compiled graphs are cached on disk by their source, which is the same with the switch on and off. The setting
    belongs to one thread or task, so it is made by the one that traces the call."""
    tag = config.cache_key_tag.partition(_CACHE_TAG)[0] + _CACHE_TAG + ("-on" if is_on else "-off")
    if config.cache_key_tag != tag:
        config.cache_key_tag = tag


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> Tensor:
    """The kernel of `aten::scaled_dot_product_attention`, on the CPU and for its autograd."""

    def stock() -> Tensor:
        arguments = (q, k, v, attn_mask, dropout_p, is_causal)
        output: Tensor = _compat.decomposed_attention(*arguments, scale=scale, enable_gqa=enable_gqa, **unknown)
        return output

    is_on, is_eager = _state.is_on_for_call(), _compat.is_plain_eager((q, k, v, attn_mask))
    if not is_eager:
        _tag_compiler_cache(is_on)
    # With `sdpa_kernel`, the caller has asked for another back end than the fused one.
    if not is_on or is_bypassed() or not flash_sdp_enabled():
        return stock()
    if not is_eager and not (_are_ordinary(q, k, v) or _compat.is_in_compiler()):
        return stock()
    if unknown and (reason := unknown_reason(unknown)):
        return declined(reason, stock)
    # Without a fused operator of PyTorch's, a compiled graph must hold Headwise's own.
    is_unfused = not has_fused_operator(q, k, v, attn_mask, dropout_p, enable_gqa)
    if 0 in q.shape or 0 in k.shape or (not is_eager and (not is_unfused or torch.compiler.is_exporting())):
        return stock()
    if not _is_plainly_valid(q, k, v, attn_mask, is_causal, enable_gqa):
        return declined("q, k, v and the mask have an unusual mix of shapes", stock) if is_unfused else stock()
    is_trained = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if reason := reason_to_decline(q, k, v, is_trained, not is_unfused):
        return declined(reason, stock)
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    mask, bias = (attn_mask, None) if is_boolean else (None, attn_mask)
    options = Options(mask, bias, causal=is_causal, offset=0, scale=scale, dropout=dropout_p)
    try:
        output = _drop_in.attend(q, k, v, options, not is_unfused, torch.contiguous_format)
    except (ValueError, TypeError) as error:
        reason = str(error)
    else:
        return _in_row_major(output) if is_unfused else output
    return declined(reason, stock)


def _in_row_major(x: Tensor) -> Tensor:
    """As from PyTorch's math path. `contiguous` would leave the strides of axes of size 1 as they are."""
    strides = tuple(itertools.accumulate(x.shape[:0:-1], operator.mul, initial=1))[::-1]
    return x if x.stride() == strides else x.clone(memory_format=torch.contiguous_format)


def _are_ordinary(*tensors: Tensor) -> bool:
    """As under a profiler or a dispatch mode."""
    return all(type(x) is Tensor for x in tensors) and not _compat.is_jit_tracing()


def _fused(
    stock: Callable[[], Any],
    inputs: tuple[Tensor, Tensor, Tensor],
    options: Options,
    is_backward: bool,
    run: Callable[[Any], Any],
) -> Any:
    """Either pass of the fused operator: `run` on the engine's checked call, or else `stock`."""
    q, k, v = inputs
    is_valid = _is_plainly_valid(q, k, v, options.bias, False, True) and q.dim() == k.dim() == v.dim() == 4
    if not is_valid or options.dropout != 0 or not len(q) == len(k) == len(v) or q.shape[-1] != v.shape[-1]:
        return stock()
    if reason := reason_to_decline(q, k, v, is_backward):
        return declined(reason, stock)
    try:
        call = _kernels.checked_call(q, k, v, options, None)
    except (ValueError, TypeError) as error:
        reason = str(error)
    else:
        return run(call)
    return declined(reason, stock)


def _by_token(shape: torch.Size, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Compiled code asserts PyTorch's layout, in which the heads lie inside the tokens."""
    return like.new_empty((shape[0], shape[2], shape[1], *shape[3:]), dtype=dtype).transpose(1, 2)


def _fused_forward(
    stock: Callable[[], Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    def run(call: Any) -> tuple[Tensor, Tensor]:
        output, lse = torch.empty_like(q), _by_token(q.shape[:-1], q, _kernels.statistics_type(q))
        call.forward(output, lse, None)
        return output, lse.masked_fill_(lse.isneginf(), 0)  # As PyTorch's, whose backward pass may follow.

    options = Options(bias=attn_mask, causal=is_causal, offset=0, scale=scale, dropout=dropout_p)
    return _fused(stock, (q, k, v), options, False, run)


def _fused_backward(
    stock: Callable[[], Any],
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    def run(call: Any) -> tuple[Tensor, ...]:
        gradients = tuple(_by_token(x.shape, x, x.dtype) for x in (q, k, v))
        call.backward(output, _kernels.statistics_of(lse), gradient, None, (*gradients, None, None))
        return gradients

    options = Options(bias=attn_mask, causal=is_causal, offset=0, scale=scale, dropout=dropout_p)
    return _fused(stock, (q, k, v), options, True, run)


def register(library: torch.library.Library) -> None:
    if not _compat.ATTENTION.holds():
        return
    if _compat.SWITCH.holds():
        for key in ("CPU", "AutogradCPU"):
            library.impl(_compat.SWITCH.name, _attention, key)
        _compat.forget_attention_kernel()
    if _compat.FUSED_FORWARD.holds() and _compat.FUSED_BACKWARD.holds():  # Either pass may follow PyTorch's other one.
        replace_kernel(library, _compat.FUSED_FORWARD.name, "CPU", _fused_forward)
        replace_kernel(library, _compat.FUSED_BACKWARD.name, "CPU", _fused_backward)
