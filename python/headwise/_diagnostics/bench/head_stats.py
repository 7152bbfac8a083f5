"""head_stats against Headwise's own forward pass, which is the only peer that takes such lengths."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._engine.attention import attention, attention_weights
from ..._inspect.head_stats import head_stats
from .workload import OURS, Settings, Workload, relative_difference


def _check(q: Any, k: Any, causal: bool) -> float:
    """The first row of the pooled map, from full weights."""
    pooled = head_stats(q[:1], k[:1], causal=causal, pooled=256)["pooled"][0, 0]
    weights = attention_weights(q[:1], k[:1], causal=causal, rows=slice(q.shape[1] // 256))[0]
    return relative_difference(pooled, weights.mean(axis=0).reshape(256, -1).sum(axis=1))


def stats_workloads(_: Settings) -> Iterator[Workload]:
    for length, causal in ((4096, False), (32768, True)):
        q, k, v = np.random.default_rng(0).standard_normal((3, 12, length, 64), np.float32)
        contenders: dict[str, Any] = {
            OURS: partial(head_stats, q, k, causal=causal, pooled=256),
            "forward pass": partial(attention, q, k, v, causal=causal),
        }
        name = "head_stats, causal" if causal else "head_stats"
        yield Workload(name, f"1,12,{length},64", contenders, check=partial(_check, q, k, causal))
