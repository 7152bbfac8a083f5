"""transformers' continuous batching, on `varlen_attention`.

It takes only a few names of attention, and gathers every request's keys from their pages at each step. So two of its
methods are wrapped, and do as before for every other name.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.fallback import report_fallback
from .._engine.options import Options
from ..torch import _device
from ._lazy import LazyTensor
from ._loading import NAME


class Requests(NamedTuple):
    """What a layer's attention is told of a step, as the keyword `headwise_requests`."""

    query_starts: Tensor
    key_starts: Tensor
    window: int | None


class _Pages(NamedTuple):
    all: Tensor
    block_table: Tensor


def with_past(module: Any, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Older releases, such as 5.19, leave it to attention to update the paged cache. That adds to `kwargs`."""
    cache: Any = kwargs.get("cache")
    if "headwise_requests" in kwargs or not hasattr(cache, "layer_to_allocator"):
        return key, value
    key, value = cache.update(key, value, module.layer_idx, kwargs)
    return key, value


def ragged(requests: Requests, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Options]:
    """`[1, heads, tokens, size]` as the arguments of a ragged call, without the padding of a compiled step."""
    left = None if requests.window is None else requests.window - 1
    options = Options(causal=True, left=left, query_starts=requests.query_starts)
    q = q[0].transpose(0, 1)[: int(requests.query_starts[-1])]
    keys, values = (x.compact if isinstance(x, LazyTensor) else None for x in (k, v))
    if keys is not None and values is not None:
        lengths = requests.key_starts.diff()
        return q, keys.all, values.all, options._replace(block_table=keys.block_table, key_lengths=lengths)
    k, v = (x[0].transpose(0, 1)[: int(requests.key_starts[-1])] for x in (k, v))
    return q, k, v, options._replace(key_starts=requests.key_starts)


def _block_table(read_index: Any, key_starts: Tensor, page_length: int) -> Tensor:
    """`read_index` has the slot of every key. It is new at each step, so it keeps the table for the other layers."""
    if not hasattr(read_index, "headwise_table"):
        firsts = key_starts[:-1, None] + torch.arange(0, int(key_starts.diff().max()), page_length)
        read_index.headwise_table = read_index[firsts.clamp(max=len(read_index) - 1)] // page_length
    table: Tensor = read_index.headwise_table
    return table


def _written(pages: Tensor, states: Tensor, write_index: Tensor, read_index: Tensor, table: Tensor) -> Tensor:
    slots = pages.flatten(0, 1)
    slots.index_copy_(0, write_index, states[0].transpose(0, 1))
    shape = (1, slots.shape[1], len(read_index), slots.shape[2])
    return LazyTensor(
        _Pages(pages, table), lambda: slots[read_index].transpose(0, 1)[None], shape, pages.dtype, pages.device
    )


def _obstacle(model: Any) -> str | None:
    if reason := _device.unsupported_reason(torch.empty(0, device=model.device)):
        return reason
    if model.device.type != "cpu":
        return "only the CPU kernels take pages"
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        return "some layers read the keys of others"
    # Models that can take flash attention hand the requests' bounds on to their attention.
    return None if model._supports_flash_attn else f"{type(model).__name__} needs a dense mask"


def patch_batching() -> None:
    """It does nothing where transformers' paged cache is built otherwise. That then refuses our name itself."""
    try:
        from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache
        from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator

        switch, update = ContinuousBatchingManager.switch_to_cb_friendly_attn, PagedAttentionCache.update
    except (ImportError, AttributeError):
        return
    if list(inspect.signature(update).parameters)[1:] != ["key_states", "value_states", "layer_idx", "kwargs"]:
        return

    @functools.wraps(switch)
    def switch_unless_served(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)
        elif reason := _obstacle(model):
            report_fallback(f"continuous batching runs on transformers' own attention, since {reason}")
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
            switch(self, model, *args, **kwargs)
            self._original_attn_impl = NAME

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(update)
    def update_pages(self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return update(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        key_starts = kwargs["cu_seq_lens_k"][allocator.layer_type]
        window = getattr(allocator, "sliding_window", None)
        kwargs["headwise_requests"] = Requests(kwargs["cu_seq_lens_q"], key_starts, window)
        read_index, write_index = kwargs["read_index"][allocator.index], kwargs["write_index"][allocator.index]
        # A sliding layer's slots are a ring, which is gathered in order.
        if type(allocator) is not FullAttentionCacheAllocator or len(read_index) == 0:
            return update(self, key_states, value_states, layer_idx, kwargs)
        keys, values = allocator.get_cache_for_block_table(layer_idx)
        places = write_index, read_index, _block_table(read_index, key_starts, keys.shape[1])
        return _written(keys, key_states, *places), _written(values, value_states, *places)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_served
    PagedAttentionCache.update = update_pages
