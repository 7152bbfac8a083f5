"""Joins the groups' outputs and caches into those of the padded batch."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import _cache, _compat
from .arguments import UnsupportedError
from .groups import Group
from .heads import tuple_like

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, _cache.GrowingLayer, _cache.GrowingSlidingLayer)


def parts_of(cache: Any) -> list[Any]:
    is_pair = type(cache) is EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def is_joinable(cache: Any) -> bool:
    """Whether it holds nothing but a key and a value for each token."""
    return _compat.CACHE_LAYERS.holds() and all(
        type(part) in (DynamicCache, _cache.Cache)
        and not part.offloading
        and all(type(layer) in _PLAIN_LAYERS for layer in part.layers)
        for part in parts_of(cache)
    )


def empty_cache_like(cache: Any, config: Any = None) -> Any:
    """Without a config, its layers keep every token."""
    parts = [DynamicCache(config=config) for _ in parts_of(cache)]
    return parts[0] if len(parts) == 1 else EncoderDecoderCache(*parts)


class Joiner:
    """For one call. `kept` is `[batch, length]`, and the joined tensors have zeros where it is false."""

    def __init__(self, groups: list[Group], kept: Tensor, encoder_length: int, config: Any) -> None:
        self._groups, self._shape, self._encoder_length, self._config = groups, kept.shape, encoder_length, config
        self._row_order = torch.cat([x.rows for x in groups]).argsort()
        places = torch.cat([(x.rows[:, None] * kept.shape[1] + x.columns).flatten() for x in groups])
        sources = places.new_zeros(kept.numel()).index_copy_(0, places, torch.arange(len(places), device=places.device))
        #: Each slot's place among the groups' tokens, after which there is one of zeros.
        self._sources = sources.where(kept.flatten(), len(places))
        #: By the id of the first group's tensor or cache. So one that is returned twice is still one.
        self.joined: dict[int, Any] = {}

    def join(self, pieces: Sequence[Any], name: str = "an output") -> Any:
        """`pieces` has the same output of each group."""
        first = pieces[0]
        if isinstance(first, dict):
            output = copy.copy(first)
            for key in first:
                output[key] = self.join([x[key] for x in pieces], key)
            return output
        if isinstance(first, (tuple, list)):
            return tuple_like(first, [self.join(parts, name) for parts in zip(*pieces, strict=True)])
        if first is not None and id(first) not in self.joined:
            if isinstance(first, Cache) and is_joinable(first):
                self.fill(empty_cache_like(first, self._config), pieces)
            else:
                self.joined[id(first)] = self._tensor(pieces, name)
        return self.joined.get(id(first))

    def _tensor(self, pieces: Sequence[Any], name: str) -> Tensor:
        """One with three axes or more has an entry for each token, and a smaller one has one for each row."""
        first, shapes = pieces[0], [list(getattr(x, "shape", ())) for x in pieces]
        axes = 2 if len(shapes[0]) > 2 else 1
        if shapes != [[*x.columns.shape[:axes], *shapes[0][axes:]] for x in self._groups]:
            advice = "; turn use_mems_eval off in its config" if name == "mems" else ""
            raise UnsupportedError(f"it returns {name}, which is not for each row or for each token{advice}")
        if axes == 1:
            return torch.cat(list(pieces))[self._row_order]
        tokens = torch.cat([*(x.flatten(0, 1) for x in pieces), first.new_zeros(1, *first.shape[2:])])
        return torch.unflatten(tokens.index_select(0, self._sources.to(first.device)), 0, self._shape)

    def fill(self, cache: Any, pieces: Sequence[Any]) -> None:
        """Moves the groups' keys and values into the empty `cache`, at their columns of the padded batch."""
        self.joined[id(pieces[0])] = cache
        for is_cross, (whole, *parts) in enumerate(zip(parts_of(cache), *map(parts_of, pieces), strict=True)):
            for index, layer in enumerate(parts[0].layers):
                if layer.get_seq_length() == 0:  # It reads another layer's.
                    continue
                layers = [part.layers[index] for part in parts]
                keys = self._padded([x.keys for x in layers], is_cross)
                values = self._padded([x.values for x in layers], is_cross)
                for x in layers:  # Freed one by one, they add little to the peak.
                    x.keys = x.values = None
                whole.update(keys, values, index)
                if is_cross:
                    cache.is_updated[index] = True

    def _padded(self, pieces: list[Tensor], is_cross: int) -> Tensor:
        _, heads, _, size = pieces[0].shape
        whole = pieces[0].new_zeros(self._shape[0], heads, self._encoder_length if is_cross else self._shape[1], size)
        for x, group in zip(pieces, self._groups, strict=True):
            # A sliding layer has only the last ones.
            columns = torch.arange(x.shape[2], device=x.device) if is_cross else group.columns[:, -x.shape[2] :]
            whole[group.rows[:, None], :, columns] = x.transpose(1, 2)
        return whole
