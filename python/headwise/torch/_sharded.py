"""DTensors. Batch entries and heads are independent, so each rank attends to its own. Other splits are gathered."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.options import TABLE, Options, arrays_of
from ._routes.composite.blocks import output_shape
from ._tensors import check_input


def is_sharded(q: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(q, module.DTensor)


def _split_axes(q: Any, k: Tensor, v: Tensor | None, options: Options) -> list[int | None]:
    """For each dimension of the mesh, the axis that stays split, counted from the end."""
    axes: list[int | None] = []
    for place, placement in enumerate(q.placements):
        axis = placement.dim - q.dim() if type(placement).__name__ == "Shard" else -1
        ranks = q.device_mesh.size(place)
        for before, other in enumerate(axes):
            ranks *= q.device_mesh.size(before) if other == axis else 1
        sizes = [x.shape[axis] for x in (k, v) if x is not None and x.dim() >= -axis]
        divides = q.shape[axis] % ranks == 0 and all(size == 1 or size % ranks == 0 for size in sizes)
        # A given seed's pattern counts the entries and heads of the whole.
        axes.append(axis if axis < -2 and divides and not (options.dropout > 0 and options.seed is not None) else None)
    return axes


def attend(
    attend_locally: Callable[..., Any], q: Any, k: Any, v: Any, options: Options, want_lse: bool, rows: Any
) -> tuple[Any, Any]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if options.query_starts is not None:
        raise TypeError("q is a DTensor, which varlen_attention does not take; pass each rank's local tensors")
    k, v = check_input("k", k), None if v is None else check_input("v", v)
    mesh, axes = q.device_mesh, _split_axes(q, k, v, options)

    def local(x: Any, inner: Sequence[str] = ("heads", "length", "size")) -> Any:
        """`inner` are the axes of `x` after the batch."""
        if x is None:
            return None
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        placements, of_gradient = [], []
        for axis in axes:
            own = -1 if axis is None or (axis == -3 and "heads" not in inner) else x.dim() + axis + 3 - len(inner)
            placements.append(Shard(own) if 0 <= own < x.dim() and x.shape[own] > 1 else Replicate())
            of_gradient.append(Partial() if axis is not None and placements[-1].is_replicate() else placements[-1])
        return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

    arrays = {name: local(x, TABLE[name].axes) for name, x in arrays_of(options).items()}
    if options.dropout > 0 and options.seed is None:
        # Ranks that seed their generators alike must differ in their patterns, unless they hold the same part.
        part = sum(mesh.get_local_rank(place) << (16 * place) for place, axis in enumerate(axes) if axis is not None)
        arrays["seed"] = torch.randint(2**62, ()) ^ part
    results = attend_locally(local(q), local(k), local(v), options._replace(**arrays), want_lse, local(rows, ("rows",)))
    rank = len(output_shape(q, k, v, options, rows))
    placements = [Replicate() if axis is None else Shard(rank + axis) for axis in axes]
    output, lse = (None if x is None else DTensor.from_local(x, mesh, placements) for x in results)
    return output, lse
