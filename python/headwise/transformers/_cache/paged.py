"""transformers' continuous batching, as ragged calls that read its pages where they lie."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._engine.fallback import report_fallback
from ..._engine.options import Options
from ...torch import _device
from .. import _compat
from .._lazy_tensor import LazyTensor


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


def ragged_call(requests: Requests, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Options]:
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


def _unsupported_reason(model: Any) -> str | None:
    if reason := _compat.PAGES.unsupported_reason() or _device.unsupported_reason(torch.empty(0, device=model.device)):
        return reason
    if model.device.type != "cpu":
        return "only the CPU kernels take pages"
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        return "some layers read the keys of others"
    return None if _compat.takes_bounds(model) else f"{type(model).__name__} needs a dense mask"


@_compat.CHOOSE_FOR_BATCHING
def _choose_unless_served(choose: Any, manager: Any, /, model: Any, *args: Any, **kwargs: Any) -> None:
    choose_stock = functools.partial(choose, manager, model, *args, **kwargs)
    if _compat.implementation(model.config) != _compat.NAME:
        choose_stock()
    elif reason := _unsupported_reason(model):
        report_fallback(f"continuous batching runs on transformers' own attention, since {reason}")
        _compat.lend_to_host(manager, model, choose_stock)


@_compat.UPDATE_PAGES
def _update_pages(update: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_ours = _compat.implementation(getattr(cache, "config", None)) == _compat.NAME and _compat.PAGES.holds()
    return _update_in_place(update, cache, *args, **kwargs) if is_ours else update(cache, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update_in_place(update: Any, cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
    allocator = cache.layer_to_allocator[layer_idx]
    key_starts = kwargs["cu_seq_lens_k"][allocator.layer_type]
    window = getattr(allocator, "sliding_window", None)
    kwargs["headwise_requests"] = Requests(kwargs["cu_seq_lens_q"], key_starts, window)
    read_index, write_index = kwargs["read_index"][allocator.index], kwargs["write_index"][allocator.index]
    # A sliding layer's slots are a ring, which is gathered in order.
    if type(allocator) is not _compat.FullAllocator or len(read_index) == 0:
        return update(cache, key_states, value_states, layer_idx, kwargs)
    keys, values = allocator.get_cache_for_block_table(layer_idx)
    places = write_index, read_index, _block_table(read_index, key_starts, keys.shape[1])
    return _written(keys, key_states, *places), _written(values, value_states, *places)
