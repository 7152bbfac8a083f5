"""Which tokens each rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

LAYOUTS = ("contiguous", "zigzag")


class Chunk(NamedTuple):
    """A run of consecutive tokens on one rank."""

    #: Its first token's place in the whole sequence, and in the rank's slice.
    first: int
    start: int
    size: int


def even_lengths(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


def chunks_of(lengths: Sequence[int], layout: str) -> list[list[Chunk]]:
    """For each rank. In a zigzag, the first halves of the slices run forward through the ranks, and the rest back."""
    chunks, front, back = [], 0, sum(lengths)
    for length in lengths:
        half = length if layout == "contiguous" else (length + 1) // 2
        back -= length - half
        chunks.append([Chunk(front, 0, half), Chunk(back, half, length - half)][: 1 + (layout == "zigzag")])
        front += half
    return chunks
