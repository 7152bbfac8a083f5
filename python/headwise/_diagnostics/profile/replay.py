"""Times a shape that a program used, on Headwise and on PyTorch, with random numbers and the program's own masks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._engine import hooks
from ..._engine.options import Options, arrays_of
from ...torch import _dispatch
from ...torch._compat import stock_attention
from ...torch._routes import host
from ...torch._routes.composite.blocks import WHOLE, Call
from ...torch._switch._choice import bypassed
from ..bench.timing import median_seconds

#: PyTorch may build a number for each, several times over.
_MOST_SCORES = 1 << 28


class Sample(NamedTuple):
    #: Of q, k and v.
    shapes: tuple[torch.Size, ...]
    dtype: torch.dtype
    options: Options
    learns_bias: bool


def sample_of(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> Sample | None:
    """None if PyTorch has no such call."""
    if v is None or not host.can_express(q, k, v, options._replace(dropout=0.0, bias=None), False):
        return None
    learns_bias = options.bias is not None and options.bias.requires_grad
    detached = {name: x.detach() for name, x in arrays_of(options).items()}
    return Sample((q.shape, k.shape, v.shape), q.dtype, options._replace(seed=None, **detached), learns_bias)


def _stock_call(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Callable[[], Tensor] | None:
    """Its mask is built beforehand, as a model builds one for all its layers."""
    call = Call(q, k, v, options, None)
    causal = host.is_top_left_causal(call, WHOLE)
    is_plain = not (options.dropout or arrays_of(options)) and (causal or call.sides(WHOLE) == (None, None))
    if not is_plain and math.prod(call.shape[:-1]) * call.keys > _MOST_SCORES:
        return None
    mask = None if causal else call.visible(WHOLE)
    if (bias := call.options.bias) is not None:
        mask = (bias if mask is None else bias.detach().where(mask, -math.inf)).to(q.dtype)
    shares_heads = q.dim() > 2 and k.dim() > 2 and q.shape[-3] > k.shape[-3]
    keywords = {"scale": options.scale, "enable_gqa": shares_heads}
    return partial(stock_attention, q, k, v, mask, options.dropout, causal, **keywords)


def speedup(sample: Sample, with_backward: bool) -> float | None:
    """PyTorch's time over Headwise's. The program's generator, and any profile around this one, see nothing of it."""
    others, hooks.profiles[:] = hooks.profiles[:], []
    try:
        with bypassed(), torch.random.fork_rng([]), torch.inference_mode(False), torch.set_grad_enabled(with_backward):
            return _speedup(sample, with_backward)
    finally:
        hooks.profiles[:0] = others


def _speedup(sample: Sample, with_backward: bool) -> float | None:
    q, k, v = (torch.randn(x, dtype=sample.dtype, device="cpu", requires_grad=with_backward) for x in sample.shapes)
    options = sample.options._replace(**{name: x.clone() for name, x in arrays_of(sample.options).items()})
    if sample.learns_bias:
        options.bias.requires_grad_()

    def passes(forward: Callable[[], Tensor]) -> Any:
        output = forward()
        return torch.autograd.grad(output, (q, k, v), output.detach()) if with_backward else output

    if (stock := _stock_call(q, k, v, options)) is None:
        return None
    ours = partial(passes, lambda: _dispatch.attend(q, k, v, options, False)[0])
    seconds = median_seconds({"ours": ours, "stock": partial(passes, stock)}, 3)
    return seconds["stock"] / seconds["ours"]
