"""An example in small whole numbers, which can be followed with a pencil."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .example import Example, Matrix, Tokens, check_size, compute

#: What a row's largest weight should be near.
_TARGET_WEIGHT = 0.6
_MOST_DRAWS, _DRAW_BUDGET = 400, 400_000


@dataclass
class Side:
    """The input or the context, with numbers only if the user gave some."""

    labels: list[str]
    matrix: Matrix | None = None


def numbered(count: int, word: str) -> list[str]:
    return [f"{word} {number + 1}" for number in range(count)]


def _random_below(count: int, generator: random.Random) -> int:
    """Only `random()` is promised to give the same numbers in every version of Python."""
    return int(generator.random() * count)


def draw_tokens(side: Side, width: int, generator: random.Random) -> Tokens:
    if side.matrix is not None:
        return Tokens(side.labels, side.matrix)
    # A word has one row, as in an embedding.
    rows = {label: [_random_below(4, generator) - 1 for _ in range(width)] for label in side.labels}
    return Tokens(side.labels, np.array([rows[label] for label in side.labels], np.float64))


def _draw_weight(rows: int, columns: int, generator: random.Random) -> Matrix:
    """At most two terms in a column keep the sums small at any width."""
    weight = np.zeros((rows, columns))
    shuffled = sorted(range(rows), key=lambda _: generator.random())
    for column in range(columns):
        for row in (shuffled[column % rows], _random_below(rows, generator)):
            weight[row, column] = (1, 1, -1)[_random_below(3, generator)]
    return weight


def _penalty(example: Example) -> float:
    """Even or saturated weights, zeros and repeated rows teach less."""
    values = compute(example)
    has_choice = example.visible.sum(axis=1) > 1
    largest = values["weights"].max(axis=2)[:, has_choice]
    zeros = np.mean([np.mean(values[name] == 0) for name in ("scores", "V")])
    rows = values["weights"].reshape(-1, example.visible.shape[1])
    repeats = 1 - len({row.tobytes() for row in rows.round(3)}) / len(rows)
    return float(np.abs(largest - _TARGET_WEIGHT).max(initial=0) + zeros / 2 + repeats)


def causal_mask(queries: int, keys: int, causal: bool) -> NDArray[np.bool_]:
    return np.tri(queries, keys, 0 if causal else keys, dtype=np.bool_)


def draw_example(
    x: Side, context: Side | None, width: int, heads: int, kv_heads: int, causal: bool, seed: int
) -> Example:
    if width % heads != 0:
        raise ValueError(f"the width is {width}, which {heads} heads cannot share; choose heads that divide it")
    if heads % kv_heads != 0:
        raise ValueError(f"kv_heads is {kv_heads}; expected a divisor of the {heads} heads")
    queries, keys = len(x.labels), len((context or x).labels)
    context_width = width if context is None or context.matrix is None else context.matrix.shape[1]
    shared = (context_width, width // heads * kv_heads)
    shapes = {"W_Q": (width, width), "W_K": shared, "W_V": shared, "W_O": (width, width)}
    weight_count = sum(map(math.prod, shapes.values()))
    check_size(queries, keys, heads, weight_count, sum(map(sum, shapes.values())))
    generator = random.Random(seed)

    def draw() -> Example:
        sides = draw_tokens(x, width, generator), draw_tokens(context, context_width, generator) if context else None
        example = Example(*sides, heads, kv_heads, causal_mask(queries, keys, causal))
        return replace(example, weights={name: _draw_weight(*shape, generator) for name, shape in shapes.items()})

    work = weight_count * max(queries, keys) + queries * keys * width
    return min((draw() for _ in range(min(_DRAW_BUDGET // work + 1, _MOST_DRAWS))), key=_penalty)
