"""The calls that PyTorch's own fused attention can express, for devices that Headwise has no kernels for."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._engine.options import Options
from .._checks import check_call
from .._compat import stock_attention
from .._tensors import needs_gradient
from .composite import chunks
from .composite.blocks import WHOLE, Block, Call

#: The elements of a block's mask, which PyTorch turns into floats.
MOST_MASK = 1 << 24
#: Any other option goes by chunks.
_KNOWN = (
    "mask", "bias", "offsets", "key_lengths", "segments", "seed", "causal", "left", "right", "offset", "scale",
    "dropout",
)  # fmt: skip
_UNKNOWN = [(name, default) for name, default in Options._field_defaults.items() if name not in _KNOWN]


def has_fused_operator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, shares_heads: bool
) -> bool:
    """On the CPU. Without one, PyTorch takes its math path, which builds all the scores, in float32 or wider."""
    if dropout > 0 or not q.dim() == k.dim() == v.dim() == 4:
        return False
    if mask is not None and (mask.requires_grad or mask.dim() == 3):
        return False
    is_alike = q.shape[0] == k.shape[0] == v.shape[0] and q.shape[3] == v.shape[3] and k.shape[1] == v.shape[1]
    return is_alike and (shares_heads or q.shape[1] == k.shape[1]) and q.stride(3) == k.stride(3) == v.stride(3) == 1


def can_express(q: Tensor, k: Tensor, v: Tensor | None, options: Options, want_lse: bool) -> bool:
    """Whether PyTorch's function, with a mask that is built here, gives the contract's result."""
    if v is None or want_lse or any(getattr(options, name) is not default for name, default in _UNKNOWN):
        return False
    if not q.dtype == k.dtype == v.dtype:
        return False
    # A seed asks for Headwise's pattern. PyTorch's CPU kernel has no dropout.
    if options.dropout > 0 and (options.seed is not None or q.is_cpu):
        return False
    return (options.bias is None or options.bias.dtype == q.dtype) and 0 not in (*q.shape, *k.shape, *v.shape)


def _has_kernel(q: Tensor, v: Tensor, bias: Tensor | None) -> bool:
    """If not, PyTorch builds the scores of every head, and blocks must be smaller."""
    if q.is_cpu:
        return q.shape[-1] == v.shape[-1] and not (bias is not None and bias.requires_grad)
    fits = q.dtype != torch.float64 and q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0
    return q.is_meta or (fits and q.device.type in ("cuda", "xpu"))


def _in_four_axes(call: Call, x: Tensor, may_broadcast: bool = False) -> Tensor:
    """As `[batch, heads, length, size]`, the only shape that PyTorch's fused kernels take."""
    if x.dim() < 4:
        x = x[(None,) * (4 - x.dim())]
    batch = call.heads[:-1] or [1]
    if list(x.shape[:-3]) != batch and not (may_broadcast and all(size == 1 for size in x.shape[:-3])):
        x = x.expand(*batch, *x.shape[-3:])
    x = x.flatten(0, -4)
    return x if may_broadcast or x.stride(-1) == 1 else x.contiguous()


def is_top_left_causal(call: Call, block: Block) -> bool:
    """Whether PyTorch's `is_causal` hides exactly what the options hide in this block, so that no mask is needed."""
    options, (left, right) = call.options, call.sides(block)
    others = (left, options.mask, options.bias, options.offsets, options.key_lengths, options.segments)
    if right is None or any(x is not None for x in others):
        return False
    return (block.rows.start or 0) + (options.offset or 0) + right == (block.keys.start or 0)


def _attend_block(call: Call, block: Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One call of PyTorch's attention, with all the options that hide keys made into one mask."""
    options = call.options
    if block is not WHOLE:
        q, k, v = q[:, :, block.rows], k[:, :, block.keys], v[:, :, block.keys]
    causal = is_top_left_causal(call, block)
    mask = None if causal else call.visible(block)
    sees = None
    if options.bias is not None:
        bias = call.pairs_of(options.bias, block)
        mask = _in_four_axes(call, bias if mask is None else bias.where(mask, -math.inf), True)
        largest = mask.detach().amax(-1, keepdim=True)
        sees = largest != -math.inf
        mask = mask.where(sees, 0)
        if any(x.requires_grad for x in (q, k, v, mask)):
            # PyTorch's backward pass loses a row's sum beside a huge bias. Such a bias absorbs the scores, so both go.
            absorbs = sees & (largest.abs() > 1e30)
            mask, q = mask - largest.where(absorbs, 0), q - q.detach().where(absorbs, 0)
    elif mask is not None:
        mask = _in_four_axes(call, mask, True)
        sees = mask.any(-1, keepdim=True)
        mask = mask | ~sees  # Some of its kernels give NaN for a row that sees no key.
    # Beyond the CPU, only the flash kernel shares heads, and that takes neither masks nor float32.
    shares = k.shape[1] == v.shape[1] and (q.is_cpu or (mask is None and q.dtype.itemsize == 2))
    if not shares:
        k, v = (x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if mask is not None and mask.shape[-1] != k.shape[-2]:
        mask = mask.expand(-1, -1, -1, k.shape[-2]).contiguous()
    scale = options.scale or 0.0
    if scale <= 0:  # It scales the −∞ of a causal mask too.
        q, scale = (-q, -scale) if scale < 0 else (q * 0, 1.0)
    output = stock_attention(q, k, v, mask, options.dropout, causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1])
    return output if sees is None else output.where(sees, 0)


class _SecondDerivative(torch.autograd.Function):
    """PyTorch's fused kernels have none. So a backward pass that builds a graph goes around them."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.options = options._replace(bias=None)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, None, None, None, None, None
        q, k, v, bias = ctx.saved_tensors
        wanted = (*ctx.needs_input_grad[1:5], False)
        return None, *chunks.gradients(q, k, v, ctx.options._replace(bias=bias), None, gradient, None, wanted)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, want_lse: bool, rows: None) -> tuple[Tensor, None]:
    check_call(q, k, v, options, None)
    is_trained = needs_gradient((q, k, v, options.bias))
    call = Call(q, k, v, options, None)
    inputs = [_in_four_axes(call, x) for x in (call.q, call.k, call.v)]
    given = [x for x in (call.options.mask, call.options.bias) if x is not None]
    if not _has_kernel(q, v, options.bias):
        most_pairs = chunks.most_pairs(call)
    elif any(x.shape[-2] > 1 and x.shape[-1] > 1 for x in given) or _needs_no_mask_of_pairs(call):
        most_pairs = call.queries * call.keys
    else:
        most_pairs = MOST_MASK // math.prod(call.heads if any(x.shape[-3] > 1 for x in given) else call.heads[:-1])
    blocks = list(call.blocks(most_pairs))
    # Autograd would keep every block's mask.
    run = partial(checkpoint, _attend_block, use_reentrant=False) if is_trained and len(blocks) > 1 else _attend_block
    output: Any = None
    for block in blocks:
        output = call.with_rows(output, block, run(call, block, *inputs))
    output = output.reshape(call.shape)
    if is_trained and not options.dropout > 0 and not torch.compiler.is_compiling():
        output = _SecondDerivative.apply(output, q, k, v, options.bias, options)
    return output, None


def _needs_no_mask_of_pairs(call: Call) -> bool:
    """Whether the positions make no mask with a row for each query."""
    options = call.options
    is_global = options.left is None and options.right is None and options.segments is None
    return is_global or is_top_left_causal(call, WHOLE)
