"""The mask function: it passes a pattern on as options, so that no queries × keys mask is built."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._engine.hosts import constant_when_compiled
from .._engine.options import Options
from ..torch import _tensors
from ..torch._compat import is_traced
from . import _compat
from ._compat import masking_utils
from ._lazy_tensor import LazyTensor
from ._model_code import unknown_keyword

#: The arguments of transformers' mask functions that `_pattern` honours, or that do not change a mask's meaning.
_KNOWN: tuple[str, ...] = ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "mask_function", "dtype")
_KNOWN += ("attention_mask", "device", "local_size", "use_vmap", "allow_is_causal_skip", "allow_is_bidirectional_skip")


def options_of(mask: Tensor) -> Options | None:
    """What `make_mask` knew of a mask that it made, unless that has been changed since."""
    if isinstance(mask, LazyTensor):
        return mask.compact or Options(bias=mask.dense())
    options: Options | None = getattr(mask, "_headwise", None)
    return options if options is not None and _compat.is_unchanged(mask) else None


def with_scale(mask: LazyTensor, scale: float | None) -> Options:
    """The pattern of a mask that has one. Layers share their mask and mostly their scale, so the mask keeps this."""
    pattern: Options = mask._compact
    if pattern.scale != scale:
        pattern = mask._compact = pattern._replace(scale=scale)
    return pattern


@constant_when_compiled
def _unsupported_reason(given: tuple[str, ...]) -> str | None:
    if reason := _compat.MASKS.unsupported_reason():
        return reason
    name = unknown_keyword(masking_utils.eager_mask, given, _KNOWN)
    name = name or unknown_keyword(masking_utils.sdpa_mask, given, _KNOWN)
    return name and f"transformers' mask takes {name}, which Headwise does not know, so attention gets a dense mask"


def _pattern(arguments: dict[str, Any], can_read: bool) -> Options:
    """The mask as options. Without `can_read`, the values of its tensors are unknown."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    q_offset, kv_offset, keys = arguments.get("q_offset", 0), arguments.get("kv_offset", 0), arguments["kv_length"]
    options: Options | None = None
    if can_read:
        options = _compat.recognise(function)
    elif function is masking_utils.causal_mask_function and not isinstance(q_offset, Tensor):
        options = Options(causal=True)
    elif function is masking_utils.bidirectional_mask_function:
        options, q_offset = Options(), kv_offset
    if options is None or (
        options.segments is not None and (q_offset, kv_offset, options.segments.shape[-1]) != (0, 0, keys)
    ):
        return Options(mask=masking_utils.sdpa_mask(**arguments))
    if (padding := arguments.get("attention_mask")) is not None:
        padding = _compat.padding_of(padding, keys, kv_offset)
        # On a GPU, the fastest kernels take no mask.
        padding = None if can_read and padding.all() else padding
    return options._replace(mask=padding, offset=q_offset - kv_offset)


def is_all_real(mask: Tensor) -> bool:
    """For `[batch, length]`. On one short text, a reduction of PyTorch's would take longer than the list."""
    return all(map(all, mask.tolist()))


def _needs_no_mask(arguments: dict[str, Any]) -> bool:
    """Whether eager would have none."""
    mask: Any = arguments.get("attention_mask")
    is_plain = type(mask) is Tensor and mask.is_cpu and arguments.get("local_size") is None and not is_traced()
    if is_plain and mask.shape[1:] == (arguments["kv_length"] + arguments.get("kv_offset", 0),):
        return is_all_real(mask)
    return masking_utils.eager_mask(**arguments | {"q_length": 1}) is None  # One query gets the same answer sooner.


def make_mask(**arguments: Any) -> Any:
    """Takes the keyword arguments of transformers' own mask functions.

    The mask belongs to the model, which may read it or do its own attention with it. So it is always eager's.
    """
    if reason := _unsupported_reason(tuple([name for name, x in arguments.items() if x is not None])):
        _tensors.fall_back(reason)
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"](**arguments)
    if arguments.get("allow_is_bidirectional_skip") and _needs_no_mask(arguments):
        return None
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    device = torch.device(arguments.get("device", "cpu"))
    # A tracer cannot carry a LazyTensor. A static cache, whose offset is a tensor, is made to be compiled.
    static = isinstance(arguments.get("q_offset"), Tensor) and arguments["q_length"] == 1
    if static or is_traced() or device.type not in ("cpu", "cuda", "mps", "xpu"):
        mask = masking_utils.eager_mask(**arguments)
        mask._headwise = _pattern(arguments, False)
        return mask
    arguments |= {name: int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset")}
    return LazyTensor(
        _pattern(arguments, True),
        functools.partial(masking_utils.eager_mask, **arguments),
        (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]),
        arguments.get("dtype", torch.float32),
        torch.empty(0, device=device).device,
    )
