"""Checks a call on every rank, and plans its ring."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.options import TABLE, OptionArguments, Options, arrays_of, collect
from .._engine.scalars import as_flag, check_choice
from ..torch import _device, _dispatch, _framework, _kernels, _tensors
from ._agreement import Facts, checked_group, checksum, exchange, outline, require_same
from ._layouts import LAYOUTS, Chunk, chunks_of
from ._ring import Ring, RingAttention
from ._route import plan_route, reach_of
from ._sharding import Gather

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: These have the keys as their last axis.
_OVER_KEYS = tuple(name for name, option in TABLE.items() if "keys" in option.axes)
_NAMES = {"offsets": "offset", "left": "the window's left side", "right": "the window's right side"}


def _check_own(q: Any, k: Any, v: Any, options: Options) -> None:
    """What cannot wait until the slices' lengths are known."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected [..., heads, length, head size]")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"v has length {v.shape[-2]}; expected {k.shape[-2]}, that of k")
    _tensors.check_same_types(q, k, v)
    if reason := _device.unsupported_reason(q, k, v, options) or _dispatch.unsupported_reason(q, v):
        raise ValueError(f"{reason}; distributed attention has no fallback")
    _tensors.check_tensors(q, k, v, options)
    for name, x in arrays_of(options).items():
        if "queries" in TABLE[name].axes and x.dim() > 1 and x.shape[-2] != 1:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, with a row for each query; across ranks it must be over the keys "
                "alone, as [..., 1, keys]. Use causal, window, segments or alibi for patterns"
            )


def _describe(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: str, is_seed_given: bool) -> Facts:
    """What this rank tells the others. All must agree on the part under "same" before any keys travel."""
    same: Facts = {"the function": "attention", "layout": layout}
    same |= {name: outline(x, -2) for name, x in (("q", q), ("k", k), ("v", v))}
    facts: Facts = {"same": same, "queries": q.shape[-2], "keys": k.shape[-2]}
    facts["seed"] = None if options.seed is None else int(options.seed)
    for name, value in options._asdict().items():
        if name == "seed":
            same[name] = facts["seed"] if is_seed_given else None
        elif value is not None and name in _OVER_KEYS:
            same[name] = outline(torch.atleast_1d(value), -1)
            facts[name] = torch.atleast_1d(value).shape[-1]
            facts[f"{name} values"] = {f"the values of {name}": checksum(value)}
        elif isinstance(value, Tensor):
            same[_NAMES.get(name, name)] = f"{outline(value)} and checksum {checksum(value)}"
        elif value is not None:
            same[_NAMES.get(name, name)] = value
    return facts


def _over_all_keys(name: str, x: Tensor, everyone: list[Facts], chunks: list[list[Chunk]], group: Any) -> Tensor:
    """Each rank may give its own slice, or all may give the whole."""
    sizes, lengths = ([facts[key] for facts in everyone] for key in (name, "keys"))
    if sizes == lengths:
        whole: Tensor = Gather.apply(x, -1, chunks, group)
        return whole
    if set(sizes) != {sum(lengths)} and (set(sizes) != {1} or name == "segments"):
        raise ValueError(
            f"{name} covers {sizes} keys on the ranks; expected their own {lengths}, or all {sum(lengths)} on each"
        )
    require_same(everyone, f"{name} values")
    return x.expand(*x.shape[:-1], sum(lengths))


def _whole_output_shape(q: Tensor, k: Tensor, v: Tensor, options: Options, queries: int, keys: int) -> tuple[int, ...]:
    """The engine checks the whole call, on stand-ins that take no memory, and so fails alike on every rank."""
    q, k, v = (
        x.new_empty(()).expand(*x.shape[:-2], length, x.shape[-1]) for x, length in ((q, queries), (k, keys), (v, keys))
    )
    return tuple(_kernels.checked_call(q, k, v, options, None).output_shape)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: str = "contiguous",
    return_lse: bool = False,
    **options: "Unpack[OptionArguments]",
) -> Any:
    """`headwise.attention` on a sequence that is split between the ranks of `group`. Every rank must call it.

    Each passes its slice of q, k and v, and gets its slice of the output. Options describe the whole sequence. `mask`,
    `bias` and `segments` are over keys alone, and may be sliced like k.
    """
    group = checked_group(group)

    def prepare() -> tuple[tuple[list[Tensor], Options], Facts]:
        check_choice("layout", layout, LAYOUTS)
        as_flag("return_lse", return_lse)
        inputs = [_tensors.autocast(_tensors.check_input(name, x)) for name, x in (("q", q), ("k", k), ("v", v))]
        checked = collect(_framework, q, options)
        _check_own(inputs[0], inputs[1], inputs[2], checked)
        facts = _describe(inputs[0], inputs[1], inputs[2], checked, layout, options.get("seed") is not None)
        return (inputs, checked), facts

    ((q, k, v), checked), everyone = exchange(group, q, prepare)
    require_same(everyone)
    queries, keys = ([facts[name] for facts in everyone] for name in ("queries", "keys"))
    query_chunks, key_chunks = chunks_of(queries, layout), chunks_of(keys, layout)
    whole: dict[str, Any] = {
        name: _over_all_keys(name, torch.atleast_1d(getattr(checked, name)), everyone, key_chunks, group)
        for name in _OVER_KEYS
        if name in everyone[0]
    }
    checked = checked._replace(seed=everyone[0]["seed"], **whole)
    *batch, _, size = _whole_output_shape(q, k, v, checked, sum(queries), sum(keys))
    if checked.offset is None and checked.offsets is None:
        checked = checked._replace(offset=0)

    rank, reach = group.rank(), reach_of(query_chunks, sum(keys), checked)
    route = plan_route(key_chunks, reach, rank, checked)
    ring = Ring(group, query_chunks[rank], key_chunks[rank], reach[rank], route, sum(keys), (*batch, q.shape[-2], size))
    others = checked._replace(bias=None, sinks=None)
    output, lse = RingAttention.apply(q, k, v, checked.bias, checked.sinks, others, ring)
    return (output, lse) if return_lse else output
