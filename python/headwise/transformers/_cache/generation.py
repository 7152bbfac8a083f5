"""Keeps the cache that `generate` makes for one of our models from being copied for each token.

Models check that cache's types, and users save it, so it stays transformers' own, with no attribute of ours. The spare
capacity is kept here instead, and is given up when `generate` ends.
"""

import contextvars
import weakref
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import _compat
from .growth import Growth, compact

_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
#: Of a layer's keys. transformers copies fewer in less time than it takes to append to them in place.
LEAST_GROWN_BYTES = 128 << 10


class _Call(NamedTuple):
    """A call of `generate`."""

    #: None if its cache is left alone.
    model: Any
    outer: "_Call | None"
    #: Those with spare capacity. A cache that is not returned is gone before the call ends, and so is never copied.
    layers: "weakref.WeakSet[Any]"


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("headwise_generate", default=None)
_growths: "weakref.WeakKeyDictionary[Any, Growth]" = weakref.WeakKeyDictionary()


def _growth_of(layer: Any) -> Growth | None:
    if torch.compiler.is_compiling() or type(layer) not in _LAYERS or layer.keys is None:
        return None
    return _growths.get(layer) if layer.keys.nbytes >= LEAST_GROWN_BYTES else None


@_compat.GENERATE
def _generate_and_compact(generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return generate(model, *args, **kwargs)
    is_ours = _compat.implementation(model.config.get_text_config(decoder=True)) == _compat.NAME
    may_grow = is_ours and _compat.GENERATION.holds() and _compat.CACHE_LAYERS.holds()
    call = _Call(model if may_grow else None, _call.get(), weakref.WeakSet())
    token = _call.set(call)
    try:
        return generate(model, *args, **kwargs)
    finally:
        _call.reset(token)
        for layer in list(call.layers):
            del _growths[layer]
            layer.keys, layer.values = compact(layer.keys), compact(layer.values)


@_compat.PREPARE_CACHE
def _prepare_with_capacity(prepare: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = None if torch.compiler.is_compiling() else _call.get()
    # A model with a loop of its own may prepare a cache outside any call whose end we would see.
    if call is None or call.model is not model or len(args) < 2:
        return prepare(model, *args, **kwargs)
    generation_config, model_kwargs = args[:2]
    given = {name for name, value in model_kwargs.items() if value is not None}
    result = prepare(model, *args, **kwargs)
    # An assistant's `generate` is called for each draft, and hands its cache on to the next.
    owner = call.outer if call.outer and generation_config.is_assistant else call
    for name in model_kwargs.keys() - given:
        cache = getattr(model_kwargs[name], "self_attention_cache", model_kwargs[name])
        for layer in cache.layers if type(cache) is DynamicCache and not cache.offloading else ():
            if type(layer) in _LAYERS:
                owner.layers.add(layer)
                _growths[layer] = Growth()
    return result


@_compat.UPDATE_LAYER
@_compat.UPDATE_SLIDING_LAYER
def _update_in_place(update: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    growth = _growth_of(layer)
    return update(layer, *args, **kwargs) if growth is None else growth.update(layer, *args, **kwargs)


@_compat.REORDER_LAYER
def _reorder_with_capacity(reorder: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    growth = _growth_of(layer)
    return reorder(layer, *args, **kwargs) if growth is None else growth.reorder(layer, *args, **kwargs)
