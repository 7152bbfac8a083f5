"""Which keys travel where. Every rank works this out for itself, and all reach the same answer."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._engine.options import Options
from ._layouts import Chunk

#: [ranks, chunks, 2]: for each chunk of queries, the first key that any of them may see, and one past the last.
Reach = NDArray[np.int64]


class Transfer(NamedTuple):
    """Some keys of one chunk, by their places in the whole sequence, and the rank that they go to or come from."""

    owner: int
    part: int
    keys: range
    peer: int


@dataclass
class Step:
    sends: list[Transfer] = field(default_factory=list)
    receives: list[Transfer] = field(default_factory=list)
    #: What this rank reads of what it has received, and what other ranks read of its own keys, in this step.
    reads: list[Transfer] = field(default_factory=list)
    lends: list[Transfer] = field(default_factory=list)


def overlap(keys: range, bounds: NDArray[np.int64]) -> range:
    return range(max(keys.start, int(bounds[0])), min(keys.stop, int(bounds[1])))


def reach_of(chunks: list[list[Chunk]], keys: int, options: Options) -> Reach:
    """It covers every entry of the batch."""
    first, _, size = np.moveaxis(np.array(chunks, np.int64), -1, 0)
    offsets = torch.tensor([options.offset or 0]) if options.offsets is None else options.offsets
    if offsets.numel() == 0 or keys == 0:
        return np.zeros((*first.shape, 2), np.int64)
    earliest, latest = first + int(offsets.min()), first + size - 1 + int(offsets.max())
    left, right = (2**61 if side is None else min(side, 2**61) for side in (options.left, options.right))
    begin, end = np.maximum(earliest - left, 0), np.minimum(latest + (0 if options.causal else right) + 1, keys)
    if options.key_lengths is not None and options.key_lengths.numel() > 0:
        end = np.minimum(end, int(options.key_lengths.max()))
    if options.segments is not None and options.segments.numel() > 0:
        rows = options.segments.reshape(-1, keys).cpu().numpy()
        begin = np.maximum(begin, np.min([row.searchsorted(row[earliest.clip(0, keys - 1)]) for row in rows], 0))
        end = np.minimum(end, np.max([row.searchsorted(row[latest.clip(0, keys - 1)], "right") for row in rows], 0))
    return np.stack([begin, np.where(size > 0, end, 0)], -1)


def _hulls(bounds: NDArray[np.int64], keys: range) -> NDArray[np.int64]:
    """For each rank, the span of `keys` that it reaches. An empty one is (stop, start), which widens no hull."""
    clipped = bounds.clip(keys.start, keys.stop)
    clipped[clipped[..., 0] >= clipped[..., 1]] = keys.stop, keys.start
    return np.stack([clipped[..., 0].min(1), clipped[..., 1].max(1)], -1)


def _needs_by_direction(
    reach: Reach, owner: int, keys: range, both_ways: bool
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """For each direction round the ring, the span that the rank at each distance from 1 on needs."""
    ranks, needs = len(reach), _hulls(reach, keys)
    forward = ranks // 2 if both_ways else ranks - 1
    for direction, hops in ((1, forward), (-1, ranks - 1 - forward)):
        yield direction, needs[(owner + direction * np.arange(1, hops + 1)) % ranks]


def _forwarded(needs: NDArray[np.int64], distance: int) -> range:
    """What has to make the hop to the rank at `distance`: whatever it and those after it need."""
    rest = needs[distance - 1 :]
    return range(int(rest[:, 0].min()), int(rest[:, 1].max())) if len(rest) else range(0)


def _lap(pieces: list[list[range]], reach: Reach, rank: int, both_ways: bool) -> list[Step]:
    """One step for each hop that a key could make. `pieces` has some keys of each chunk of each rank."""
    ranks = len(reach)
    steps = [Step() for _ in range(ranks - 1)]
    for owner, theirs in enumerate(pieces):
        for part, piece in enumerate(theirs):
            for direction, needs in _needs_by_direction(reach, owner, piece, both_ways):
                distance = (rank - owner) * direction % ranks
                if keys := _forwarded(needs, distance + 1):
                    steps[distance].sends.append(Transfer(owner, part, keys, (rank + direction) % ranks))
                if distance > 0 and (keys := _forwarded(needs, distance)):
                    steps[distance - 1].receives.append(Transfer(owner, part, keys, (rank - direction) % ranks))
                    if keys := range(*needs[distance - 1]):
                        steps[distance - 1].reads.append(Transfer(owner, part, keys, owner))
                for hop, need in enumerate(needs if distance == 0 else ()):
                    if keys := range(*need):
                        steps[hop].lends.append(Transfer(owner, part, keys, (rank + direction * (hop + 1)) % ranks))
    return steps


@functools.lru_cache(maxsize=16)
def _plan(key_chunks: tuple[tuple[Chunk, ...], ...], reach_bytes: bytes, rank: int, both_ways: bool) -> list[Step]:
    reach = np.frombuffer(reach_bytes, np.int64).reshape(len(key_chunks), -1, 2)
    # Past two ranks, two steps' buffers are alive at once, so each step takes half of a chunk.
    laps = 1 if len(key_chunks) <= 2 else 2
    steps = []
    for lap in range(laps):
        pieces = [
            [range(first + size * lap // laps, first + size * (lap + 1) // laps) for first, _, size in chunks]
            for chunks in key_chunks
        ]
        steps += _lap(pieces, reach, rank, both_ways)
    return steps


def plan_route(key_chunks: list[list[Chunk]], reach: Reach, rank: int, options: Options) -> list[Step]:
    """This rank's part in each step. Every rank has the same number, so that their messages keep one order.

    Keys go one way round the ring, which keeps every step of a causal zigzag even. Where attention is local they take
    the shorter way, or a neighbour's few keys would pass through every rank.
    """
    is_local = options.left is not None or options.segments is not None
    return _plan(tuple(map(tuple, key_chunks)), reach.tobytes(), rank, is_local)
