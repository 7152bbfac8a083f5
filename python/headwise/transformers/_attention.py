"""The attention function that transformers' models call."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from .._engine import hooks
from .._engine.hosts import constant_when_compiled
from .._engine.options import Options
from ..torch import _dispatch, _tensors
from ..torch._compat import is_traced
from ..torch._routes import composite
from ..torch._routes.composite.formats import dequantized
from . import _compat, _eager_trial
from ._inputs import KEYWORDS, call_of
from ._lazy_tensor import LazyTensor
from ._loading import AVERAGES
from ._masks import with_scale
from ._model_code import eager_attention, place_of_eager, unknown_keyword
from ._packed_texts import texts_of

#: By layer, the outline of a call that has passed all checks, and its scale, which is all that its keywords added to
#: the mask's pattern. Between a model's products the processor's caches are cold, so on a short text those checks would
#: take as long as attention itself.
_plain_calls: WeakKeyDictionary[torch.nn.Module, tuple[dict[str, Any], Options]] = WeakKeyDictionary()
#: By class of layer, why a call of it has been left to eager.
left_to_eager: dict[type, str] = {}


@constant_when_compiled
def unsupported_reason(layer: type, given: tuple[str, ...]) -> str | None:
    """Why a call with the keywords `given` is left to the layer's eager attention."""
    for assumed in (_compat.LOADING, _compat.COLLECTING, _compat.DENSE_MASKS):
        if reason := assumed.unsupported_reason():
            return reason
    eager = eager_attention(layer)
    name = eager and unknown_keyword(eager, given, KEYWORDS, positional=5)
    return name and f"the attention of {layer.__name__} takes {name}, which Headwise does not know, so it runs as eager"


@constant_when_compiled
def _place_of_eager(layer: type, reason: str) -> tuple[str, str]:
    """The module and the name of its eager attention, since a compiler takes no function for a constant."""
    if (place := place_of_eager(layer)) is None:
        raise RuntimeError(f'{reason}. {layer.__name__} has none that can be found: use attn_implementation="eager"')
    left_to_eager[layer] = reason
    _tensors.fall_back(reason)
    return place


def _outline(query: Tensor, key: Tensor, value: Tensor, mask: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """What the checks of a call depend on. None unless its tensors are plain, and its mask a pattern or None."""
    if torch.compiler.is_compiling() or _compat.recorded_outputs() or not type(key) is type(value) is Tensor:
        return None
    is_pattern = type(mask) is LazyTensor and type(mask.compact) is Options
    if mask is not None and not (is_pattern and mask.shape[2:] == (query.shape[2], key.shape[2])):
        return None
    # An attention that reads the positions is not served, so their values do not matter.
    return given | {"position_ids": given.get("position_ids") is None, "attention_mask": mask is None}


def attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **given: Any
) -> Any:
    """Takes `[batch, heads, length, size]`, and returns `[batch, queries, heads, size]` and perhaps the weights."""
    outline = None if args else _outline(query, key, value, attention_mask, given)
    if outline and (earlier := _plain_calls.get(module)) and outline == earlier[0]:
        options = earlier[1] if attention_mask is None else with_scale(attention_mask, earlier[1].scale)
        return _dispatch.attend(query, key, value, options, False)[0].transpose(1, 2).contiguous(), None
    named = given | dict(zip(KEYWORDS, args, strict=False)) if args else given
    names = tuple(name for name, x in named.items() if x is not None)
    reason = unsupported_reason(type(module), names)
    if reason := reason or _eager_trial.mismatch(module, query, value, attention_mask, names, named):
        if "headwise_requests" in given:  # Its step has no mask, without which eager would mix the requests.
            raise NotImplementedError(f'{reason}. For continuous batching, use attn_implementation="eager"')
        place, name = _place_of_eager(type(module), reason)
        return getattr(sys.modules[place], name)(module, query, key, value, attention_mask, *args, **given)
    given = named
    wants_maps = given.get("output_attentions") or any(x.endswith("attentions") for x in _compat.recorded_outputs())
    if (texts := texts_of(attention_mask)) is not None:
        if any(given.get(x) is not None for x in ("position_bias", "indices")) or key.shape[2] != query.shape[2]:
            raise ValueError(f"{type(module).__name__} has a position bias or keys of its own, which cannot be packed")
        if texts.options is None or wants_maps or hooks.is_observed():  # Maps keep the tokens' usual places.
            q, k, v = (texts.packing.padded(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
            output, weights = attention_forward(module, q, k, v, texts.padded_mask, **given)
            return texts.packing.packed(output), weights
    q, k, v, options = call_of(module, query, key, value, attention_mask, given)

    attend: Callable[..., Any] = _dispatch.attend
    if reason := _dispatch.unsupported_reason(query, value):
        _tensors.fall_back(reason)
    if reason or "_headwise_is_on_trial" in vars(module):  # No count, profile or capture sees the composite path.
        attend = composite.attend
    if (sinks := options.sinks) is not None and sinks.dim() == 4:
        attend, options = functools.partial(_with_sinks, attend, sinks), options._replace(sinks=None)

    if options.query_starts is not None:
        output = attend(q, k, v, options, False)[0].contiguous()
        unused = query.shape[2] - len(q)
        return (functional.pad(output, (0, 0, 0, 0, 0, unused)) if unused else output).unsqueeze(0), None
    if wants_maps:
        output, weights = _dispatch.attend_through_weights(q, k, v, options, attend)
    else:
        output, weights = attend(q, k, v, options, False)[0], None
        is_plain = attend is _dispatch.attend and (attention_mask is None or AVERAGES not in vars(module))
        if outline and is_plain and _are_constants(outline):
            scaled = Options(scale=options.scale)
            if options == (scaled if attention_mask is None else with_scale(attention_mask, options.scale)):
                _plain_calls[module] = outline, scaled
    if options.mask is not None and sinks is None and (AVERAGES in vars(module) or "position_bias" in names):
        output = _with_means(output, v, options)
    return output.transpose(1, 2).contiguous(), weights


def _are_constants(given: dict[str, Any]) -> bool:
    """Whether these keywords mean the same in any call. Dropout depends on the layer's mode."""
    return not given.get("dropout") and all(x is None or type(x) in (bool, int, float) for x in given.values())


def _sees_no_key(options: Options, queries: int) -> Tensor:
    """`[batch, 1, queries or 1, 1]` booleans, for options with a mask."""
    mask: Tensor = options.mask
    keys, right = mask.shape[-1], 0 if options.causal else options.right
    if mask.shape[-2] > 1 or (options.left is None and right is None):
        return ~mask.any(-1, keepdim=True)
    before = functional.pad(mask.cumsum(-1), (1, 0))
    positions = torch.arange(queries, device=mask.device) + (options.offset or 0)
    first = positions - (keys + queries if options.left is None else options.left)
    end = positions + 1 + (keys + queries if right is None else right)
    return (before[..., first.clamp(0, keys)] == before[..., end.clamp(0, keys)]).mT


def _with_means(output: Tensor, v: Tensor, options: Options) -> Tensor:
    """A query that sees no key has got zeros. Where the host hides keys by a finite bias, it averages all values.

    That is so under eager, and under sdpa beside a position bias.
    """
    is_blind = _sees_no_key(options, output.shape[2])
    if output.is_cpu and not is_traced() and not is_blind.any():
        return output
    value = dequantized(v, options.value_kind)
    mean = value.mean(2, keepdim=True).repeat_interleave(output.shape[1] // value.shape[1], 1)
    return torch.where(is_blind, mean.to(output.dtype), output)


def _with_sinks(
    attend: Callable[..., Any], sinks: Tensor, q: Tensor, k: Tensor, v: Tensor | None, options: Options, _: bool
) -> tuple[Tensor, None]:
    """A sink for each query leaves its keys the share Σe / (Σe + e^sink)."""
    result, lse = attend(q, k, v, options, True)
    return (result * torch.sigmoid(lse[..., None] - sinks)).to(result.dtype), None
