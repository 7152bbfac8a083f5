"""Attention rollout (Abnar and Zuidema, 2020), for one position.

A layer mixes its tokens by ½I + ½Ā, where Ā is the mean of its heads' maps. One row of the product of those is a
vector, carried from the last layer to the first. A vector times a map is `received`, with that vector as the queries'
weights, so no map is built.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .head_stats import head_stats
from .records import AttentionRecord


@dataclass
class Rollout:
    #: For each token of the input.
    shares: NDArray[Any]
    position: int
    #: The token at `position`, where it is known.
    token: str | None
    #: The number of a layer whose keys are the input.
    source: int


def _decoder_start(layers: list[AttentionRecord]) -> int:
    """A decoder begins with the self-attention before its first cross-attention."""
    return next((max(number - 1, 0) for number, layer in enumerate(layers) if layer.is_cross), len(layers))


def unsupported_reason(layers: list[AttentionRecord]) -> str | None:
    start, source, target = _decoder_start(layers), layers[0].keys, layers[-1].queries
    for number, layer in enumerate(layers):
        if layer.batch_size != layers[0].batch_size:
            return (
                f"rollout needs layers on the same batch, and {layer.name} has {layer.batch_size} entries, not "
                f"{layers[0].batch_size}, as where a model cuts its input into windows"
            )
        queries = source if number < start else target
        keys = source if layer.is_cross or number < start else target
        if start == 0 and layer.is_cross:
            keys = next(other.keys for other in layers if other.is_cross)
        if (layer.queries, layer.keys) != (queries, keys) or 0 in (queries, keys):
            return (
                f"rollout needs layers that follow each other on the same tokens, and {layer.name} has "
                f"{layer.queries} queries and {layer.keys} keys, not {queries} and {keys}. Choose `layers`, or "
                "after `generate` capture with steps=True"
            )
    return None


def roll_out(
    layers: list[AttentionRecord], position: int | None, on_layer: Callable[[int, int], object] | None = None
) -> Rollout:
    """Through cross-attention, half of what a decoder's token holds passes to the source."""
    if reason := unsupported_reason(layers):
        raise ValueError(reason)
    last, start = layers[-1], _decoder_start(layers)
    if position is None:
        real = np.flatnonzero(last.real_queries()).tolist() or [0]
        position = real[-1 if last.is_cross or last.is_causal else 0]
    if not -last.queries <= position < last.queries:
        raise ValueError(f"position is {position}, and there are {last.queries} tokens")
    held = np.zeros(last.queries)
    held[position] = 1
    crossing = next((number for number, layer in enumerate(layers) if layer.is_cross), None)
    source = held if crossing is None else np.zeros(layers[crossing].keys)
    for number, layer in reversed(list(enumerate(layers))):
        vector = source if number < start else held
        received = head_stats(layer.q, layer.k, query_weights=np.nan_to_num(vector), **layer.options)["received"]
        moved = np.delete(received, layer.silenced, 0).sum(0, np.float64) / (2 * layer.heads)
        vector /= 2
        (source if layer.is_cross else vector)[:] += moved
        if on_layer is not None:
            on_layer(len(layers) - number, len(layers))
    token = last.query_tokens[position] if last.query_tokens else None
    return Rollout(source, position % last.queries, token, crossing or 0)
