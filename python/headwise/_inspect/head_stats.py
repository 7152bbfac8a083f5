"""What each head attends to, without the queries × keys matrix."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core
from .._engine.frameworks import framework_of
from .._engine.options import OptionArguments, collect
from .._engine.quantized import unwrapped
from .._engine.scalars import as_integer, bounded_integer

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: The statistics that are one number for each head, in the order that the extension writes them.
MEANS = ("entropy", "mean_distance", "max_weight", "previous", "same", "next", "first")
_FIELDS = (*MEANS, "received", "pooled", "top_weights", "top_keys", "query_weights", "targets", "on_targets")
_MOST_TOP, _MOST_TARGETS = 256, 8


def _broadcast(name: str, given: Any, kinds: str, dtype: type, shape: tuple[int, ...]) -> Any:
    array = np.asarray(given)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} has type {array.dtype}; expected {'numbers' if 'f' in kinds else 'integers'}")
    try:
        return np.broadcast_to(array.astype(dtype), shape)
    except ValueError:
        raise ValueError(f"{name} has shape {list(array.shape)}, which does not broadcast to {list(shape)}") from None


def _pooled_shape(pooled: Any, queries: int, keys: int) -> tuple[int, int]:
    sizes = [as_integer("pooled", size) for size in (pooled if isinstance(pooled, (tuple, list)) else [pooled] * 2)]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"pooled is {pooled!r}; expected a positive size, or a pair of rows and columns")
    return min(sizes[0], queries), min(sizes[1], keys)


def head_stats(
    q: Any,
    k: Any,
    *,
    pooled: int | tuple[int, int] | None = None,
    top: int | None = None,
    query_weights: Any = None,
    targets: Any = None,
    **options: "Unpack[OptionArguments]",
) -> dict[str, Any]:
    """Statistics of the weights that `attention_weights` would give, in memory that is linear in the length.

    These are `[..., heads]`, as means over the queries that see a key: `entropy` in nats, `mean_distance` in tokens,
    `max_weight` (a query's largest), and the weight on the `previous`, `same`, `next` and `first` token. `received`
    is `[..., heads, keys]`: each key's weight, summed over the queries. None has a gradient.

    Args:
        pooled: Adds `pooled`, a map of at most this many rows and columns. A cell is the weight on its keys, as a
            mean over its queries.
        top: Adds each query's `top_weights` and `top_keys`, `[..., heads, queries, top]`, in falling order.
        query_weights: How much each query counts in the means and in `received`, broadcast to `[..., heads, queries]`.
        targets: Up to 8 keys for each query, broadcast to `[..., heads, queries, count]`; a negative one is none. Adds
            `on_targets`, `[..., heads, count]`: the weight on each, as a mean over the queries that have it.
    """
    framework = framework_of("q", q)
    k, _, checked = unwrapped(k, None, collect(framework, q, options))
    checked = checked._replace(seed=None if checked.seed is None else int(checked.seed))
    call = _core.Call(framework.check_input("q", q), framework.check_input("k", k, checked.key_kind), None, checked)
    *heads, queries, keys = call.output_shape
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(MEANS, ()) | {"received": (keys,)}
    if pooled is not None:
        shapes["pooled"] = _pooled_shape(pooled, queries, keys)
    if top is not None:
        shapes["top_weights"] = shapes["top_keys"] = (queries, bounded_integer("top", top, 1, _MOST_TOP))
    inputs = {}
    if query_weights is not None:
        inputs["query_weights"] = _broadcast("query_weights", query_weights, "biuf", np.float64, (*heads, queries))
        if not (np.asarray(query_weights) >= 0).all():
            raise ValueError("query_weights holds a negative number or NaN")
    if targets is not None:
        count = np.shape(targets)[-1] if np.ndim(targets) else 1
        if not 1 <= count <= _MOST_TARGETS:
            raise ValueError(f"targets has {count} keys for each query; expected 1 to {_MOST_TARGETS}")
        inputs["targets"] = _broadcast("targets", targets, "iu", np.int32, (*heads, queries, count))
        if (np.asarray(targets) >= keys).any():
            raise ValueError(f"targets holds {np.asarray(targets).max()}, and there are {keys} keys")
        shapes["on_targets"] = (count,)
    real = np.float64 if str(q.dtype).endswith(("float64", "f8")) else np.float32
    results = {
        name: np.empty((*heads, *shape), np.int32 if name == "top_keys" else real) for name, shape in shapes.items()
    }
    call.head_stats(tuple(map((results | inputs).get, _FIELDS)))
    return {name: framework.as_array(name, array, q) for name, array in results.items()}
