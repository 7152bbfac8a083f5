"""Keeps the cache that `generate` makes for one of our models from being copied for each token.

Models check that cache's types, and users save it, so it stays transformers' own, with no attribute of ours. The spare
room is kept here instead, and is given up when `generate` ends. transformers has no hook for any of this, so a few of
its methods are wrapped, and do as before for every other cache.
"""

import contextvars
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ._growth import Growth, compact
from ._loading import NAME

_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class _Call(NamedTuple):
    """A call of `generate`."""

    model: Any
    outer: "_Call | None"
    #: Those with spare room. A cache that is not returned is gone before the call ends, and so is never copied.
    layers: "weakref.WeakSet[Any]"


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("headwise_generate", default=None)
_growths: "weakref.WeakKeyDictionary[Any, Growth]" = weakref.WeakKeyDictionary()


def _give_room(made: Any, call: _Call) -> None:
    cache = made.self_attention_cache if isinstance(made, EncoderDecoderCache) else made
    if type(cache) is DynamicCache and not cache.offloading:
        for layer in cache.layers:
            if type(layer) in _LAYERS:
                call.layers.add(layer)
                _growths[layer] = Growth()


def _take_room_back(call: _Call) -> None:
    for layer in list(call.layers):
        del _growths[layer]
        layer.keys, layer.values = compact(layer.keys), compact(layer.values)


def _growth_of(layer: Any) -> Growth | None:
    if torch.compiler.is_compiling() or type(layer) not in _LAYERS:
        return None
    return _growths.get(layer)


def _patch_update(layer_class: Any) -> None:
    update = layer_class.update

    @functools.wraps(update)
    def update_in_room(self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (growth := _growth_of(self)) is None:
            return update(self, key_states, value_states, *args, **kwargs)
        return growth.update(self, key_states, value_states)

    layer_class.update = update_in_room


def patch_generation() -> None:
    generate, prepare = GenerationMixin.generate, GenerationMixin._prepare_cache_for_generation
    reorder = CacheLayerMixin.reorder_cache

    @functools.wraps(generate)
    def generate_and_compact(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return generate(self, *args, **kwargs)
        call = _Call(self, _call.get(), weakref.WeakSet())
        token = _call.set(call)
        try:
            return generate(self, *args, **kwargs)
        finally:
            _call.reset(token)
            _take_room_back(call)

    @functools.wraps(prepare)
    def prepare_with_room(self: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name for name, value in model_kwargs.items() if value is not None}
        result = prepare(self, generation_config, model_kwargs, *args, **kwargs)
        call = None if torch.compiler.is_compiling() else _call.get()
        # A model with a loop of its own may prepare a cache outside any call whose end we would see.
        if call and call.model is self and self.config.get_text_config(decoder=True)._attn_implementation == NAME:
            # An assistant's `generate` is called for each draft, and hands its cache on to the next.
            owner = call.outer if call.outer and generation_config.is_assistant else call
            for name in model_kwargs.keys() - given:
                _give_room(model_kwargs[name], owner)
        return result

    @functools.wraps(reorder)
    def reorder_in_room(self: Any, beam_idx: Tensor) -> None:
        if (growth := _growth_of(self)) is None:
            reorder(self, beam_idx)
        else:
            growth.reorder(self, beam_idx)

    for layer_class in _LAYERS:
        _patch_update(layer_class)
    CacheLayerMixin.reorder_cache = reorder_in_room
    GenerationMixin.generate = generate_and_compact
    GenerationMixin._prepare_cache_for_generation = prepare_with_room
