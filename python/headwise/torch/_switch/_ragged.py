"""The flash operators that `torch.nn.attention.varlen` ends in. PyTorch has no CPU kernels for them."""

from typing import Any

import torch
from torch import Tensor

from ..._engine.fallback import report_fallback
from ..._engine.options import Options
from .. import _compat, _kernels, _spare_tokens, _tensors
from . import _state


def _options(
    q: Tensor,
    k: Tensor,
    starts: tuple[Tensor | None, Tensor | None],
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Options:
    """A keyword that a later PyTorch adds is a TypeError here, since there is no kernel to leave the call to."""
    query_starts, key_starts = starts
    if query_starts is None or dropout != 0:
        raise NotImplementedError("on the CPU, the flash operators take only what varlen_attn passes them")
    left, right = (None if side is None or side < 0 else side for side in (window_size_left, window_size_right))
    bounds = (query_starts, query_starts if key_starts is None else key_starts)
    places = _spare_tokens.placed(q, k, bounds, seqused_k, block_table, alibi_slopes)
    return Options(causal=causal, left=left, right=right, scale=scale, **places)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **keywords: Any) -> tuple[Tensor, ...]:
    if not _state.is_on_for_call():
        raise NotImplementedError(
            "PyTorch has no flash kernel for the CPU, and headwise.torch.enable() is not in force"
        )
    query_starts, key_starts, _, _, dropout, causal, _ = rest
    _tensors.check_same_types(q, k, v)
    options = _options(q, k, (query_starts, key_starts), dropout, causal, **keywords)
    output, lse, _ = _kernels.forward(q, k, v, options, None, True, False)
    assert lse is not None
    generator, unused = (torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return output, lse.T.contiguous(), generator, unused, q.new_empty(0)


def _forward_into(out: Tensor, *args: Any, **keywords: Any) -> Tensor:
    output, lse, *_ = _forward(*args, **keywords)
    if out.shape != output.shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(output.shape)}")
    out.copy_(output)
    return lse


def _backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, *rest: Any, **keywords: Any
) -> tuple[Tensor | None, ...]:
    query_starts, key_starts, _, _, dropout, causal, _, _ = rest
    options = _options(q, k, (query_starts, key_starts), dropout, causal, **keywords)
    upstream = (output, _kernels.statistics_of(lse.T), gradient, None)
    return tuple(_kernels.backward(q, k, v, options, None, upstream, (True, True, True, False, False))[:3])


def register(library: torch.library.Library) -> None:
    kernels = {_compat.FLASH_FORWARD: _forward, _compat.FLASH_BACKWARD: _backward, _compat.FLASH_INTO: _forward_into}
    kernels.pop(None, None)
    if not all(operator.holds() for operator in (_compat.SWITCH, *kernels)):
        return
    try:
        torch.library.get_kernel(_compat.FLASH_FORWARD.name, "CPU")
    except RuntimeError:
        for operator, kernel in kernels.items():
            library.impl(operator.name, kernel, "CPU")
    else:
        report_fallback(
            "this version of PyTorch has flash kernels of its own for the CPU, so varlen_attn stays with them"
        )
