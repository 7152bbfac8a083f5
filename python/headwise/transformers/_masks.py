"""The mask function: it passes a pattern on as options, so that no queries × keys mask is built."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from transformers import masking_utils

from .._engine.options import Options
from ..torch import _compat
from ._lazy import LazyTensor
from ._patterns import recognise


def options_of(mask: Tensor) -> Options | None:
    """What `make_mask` knew of a mask that it made, unless that has been changed since."""
    if isinstance(mask, LazyTensor):
        return mask.compact or Options(bias=mask.dense())
    options: Options | None = getattr(mask, "_headwise", None)
    if options is None:
        return None
    if torch.compiler.is_dynamo_compiling():
        comptime(_look_at_mask)
        return options if _take_answer() else None
    return options if _is_unchanged(mask) else None


def _is_unchanged(mask: Tensor) -> bool:
    return not mask.is_inference() and mask._version == 0


# To traced code a tensor's version is an unknown number. So the compiler is asked to look at its own stand-in.
_answers: list[bool] = []


def _look_at_mask(context: Any) -> None:
    mask = context.get_local("mask")
    node, fake = mask.as_proxy().node, mask.as_fake()
    # PyTorch 2.10 records `x[index] = number` without running it on the stand-in.
    assigned = (x.args[0] for x in node.graph.find_nodes(op="call_function", target=operator.setitem))
    is_assigned = any(torch._C._is_alias_of(x.meta["example_value"], fake) for x in assigned)  # type: ignore[attr-defined]
    _answers.append(node.op != "placeholder" and _is_unchanged(fake) and not is_assigned)


def _take_answer() -> bool:
    return _answers.pop()


_take_answer._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if attention_mask is None:
        return None
    padding: Tensor = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    # A copy, since the caller may refill their mask before the backward pass.
    return padding[:, None, None, kv_offset : kv_offset + kv_length].to(torch.bool, copy=True)


def _eager_has_none(arguments: dict[str, Any]) -> bool:
    """Asked of a single query, which gets the same answer without the work."""
    return (
        bool(arguments.get("allow_is_bidirectional_skip"))
        and masking_utils.eager_mask(**arguments | {"q_length": 1}) is None
    )


def _pattern(arguments: dict[str, Any], can_read: bool) -> Options:
    """The mask as options. Without `can_read`, the values of its tensors are unknown."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    q_offset, kv_offset, keys = arguments.get("q_offset", 0), arguments.get("kv_offset", 0), arguments["kv_length"]
    options: Options | None = None
    if can_read:
        options = recognise(function)
    elif function is masking_utils.causal_mask_function and not isinstance(q_offset, Tensor):
        options = Options(causal=True)
    elif function is masking_utils.bidirectional_mask_function:
        options, q_offset = Options(), kv_offset
    if options is None or (
        options.segments is not None and (q_offset, kv_offset, options.segments.shape[-1]) != (0, 0, keys)
    ):
        return Options(mask=masking_utils.sdpa_mask(**arguments))
    padding = _padding(arguments.get("attention_mask"), keys, kv_offset)
    # On a GPU, the fastest kernels take no mask.
    if can_read and padding is not None and padding.all():
        padding = None
    return options._replace(mask=padding, offset=q_offset - kv_offset)


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the keyword arguments of transformers' own mask functions.

    The mask belongs to the model, which may read it or do its own attention with it. So it is always eager's.
    """
    if _eager_has_none(arguments):
        return None
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    device = torch.device(arguments.get("device", "cpu"))
    # A tracer cannot carry a LazyTensor. A static cache, whose offset is a tensor, is made to be compiled.
    static = isinstance(arguments.get("q_offset"), Tensor) and arguments["q_length"] == 1
    if static or _compat.is_traced() or device.type not in ("cpu", "cuda", "mps", "xpu"):
        mask: Tensor = masking_utils.eager_mask(**arguments)
        mask._headwise = _pattern(arguments, False)  # type: ignore[attr-defined]
        return mask
    arguments |= {name: int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset")}
    return LazyTensor(
        _pattern(arguments, True),
        functools.partial(masking_utils.eager_mask, **arguments),
        (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]),
        arguments.get("dtype", torch.float32),
        torch.empty(0, device=device).device,
    )
