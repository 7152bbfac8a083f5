"""Attention on a float16 or quantized cache, beside ggml's on the same bytes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._engine.attention import attention
from ..._engine.blocks import KINDS
from ..._engine.quantized import Quantized, quantize
from ..._engine.runtime import get_num_threads
from .ggml_peer import ggml_makers
from .shapes import Shape
from .workload import OURS, Settings, Workload

CACHE_TYPES = ("float16", *KINDS)
_USUAL_TYPES = ("float16", "q8_0", "q4_0")
#: Heads, key heads and head size.
_MODELS = {"SmolLM2 135M": (9, 3, 64), "Llama 1B": (32, 8, 64), "Llama 8B": (32, 8, 128), "Qwen3 30B": (32, 4, 128)}
#: Queries and keys.
_JOBS = {"prompt": (256, 8192), "4 tokens": (4, 8192), "1 token": (1, 16384)}
#: Errors are taken on the last queries of every head.
_CHECKED_QUERIES = 16


def _errors(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], results: dict[str, Any]) -> dict[str, float]:
    """Each result's relative distance from causal attention in float64, on the numbers that the cache holds."""
    q = q[0, :, -_CHECKED_QUERIES:].astype(np.float64)
    (_, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    visible = np.tri(queries, keys, keys - queries, bool)
    groups = []
    for group, own_keys, own_values in zip(np.split(q, key_heads), k[0], v[0], strict=True):
        scores = np.where(visible, group @ own_keys.T.astype(np.float64) * size**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        groups.append(weights @ own_values.astype(np.float64) / weights.sum(-1, keepdims=True))
    exact = np.concatenate(groups)
    return {
        name: float(np.linalg.norm(x[0, :, -queries:] - exact) / np.linalg.norm(exact)) for name, x in results.items()
    }


def _workload(shape: Shape, kind: str, rounds_factor: int) -> Workload:
    """The tensors are laid out as llama.cpp's are, with each token's heads side by side."""
    random = np.random.default_rng(0)

    def stored(numbers: NDArray[Any], kind: str) -> Any:
        data = quantize(numbers, kind).data if kind in KINDS else numbers.astype(kind)
        data = np.ascontiguousarray(data.swapaxes(1, 2)).swapaxes(1, 2)
        return Quantized(data, kind) if kind in KINDS else data

    q = stored(random.standard_normal((1, shape.heads, shape.queries, shape.size), "f4"), "float32")
    cache = [stored(random.standard_normal((1, shape.kv_heads, shape.keys, shape.size), "f4"), kind) for _ in "kv"]
    numbers = [x.dequantize() for x in cache] if kind in KINDS else cache
    offset = shape.keys - shape.queries
    attend = partial(attention, causal=True, offset=offset)
    asides: dict[str, Callable[[], Any]] = {}
    if kind in KINDS:
        asides["Own float16"] = partial(attend, *(stored(x, "float16") for x in (q, *numbers)))
    return Workload(
        f"{shape.name}, {kind}",
        str(shape),
        {OURS: partial(attend, q, *cache)},
        asides,
        makers=ggml_makers([q, *cache], np.tri(shape.queries, shape.keys, offset, bool), kind, get_num_threads()),
        operations=4.0 * shape.heads * shape.queries * (shape.keys - (shape.queries - 1) / 2) * shape.size,
        tolerance=1e-2,
        errors=partial(_errors, q, *numbers),
        rounds_factor=rounds_factor,
    )


def ggml_workloads(settings: Settings) -> Iterator[Workload]:
    for model, (heads, key_heads, size) in _MODELS.items():
        for job, (queries, keys) in _JOBS.items():
            # The kinds differ most on one token, so the rarer ones have no other row unless they are named.
            for kind in settings.kinds or (CACHE_TYPES if queries == 1 else _USUAL_TYPES):
                shape = Shape(f"{model}, {job}", 1, heads, key_heads, queries, keys, size)
                yield _workload(shape, kind, 5 if queries == 1 and kind in _USUAL_TYPES else 1)
