"""The constants of a worksheet, and every value that the engine computes from them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ... import _core
from ..._engine.options import Options

Matrix = NDArray[np.float64]

MOST_TOKENS, MOST_WIDTH, MOST_HEADS, MOST_CELLS = 256, 512, 64, 1_500_000


@dataclass
class Tokens:
    labels: list[str]
    #: A row for each token.
    matrix: Matrix


@dataclass
class Example:
    input: Tokens
    #: What cross-attention attends to.
    context: Tokens | None
    heads: int
    kv_heads: int
    #: [queries, keys]
    visible: NDArray[np.bool_]
    #: W_Q, W_K, W_V and W_O, and perhaps b_Q … b_O as single rows.
    weights: dict[str, Matrix] = field(default_factory=dict)
    rope: bool = False
    origin: str = ""

    @property
    def keys(self) -> Tokens:
        return self.context or self.input


def check_size(queries: int, keys: int, heads: int, weights: int, widths: int) -> None:
    """`weights` counts those of all four matrices, and `widths` their rows and columns."""
    if max(queries, keys) > MOST_TOKENS:
        raise ValueError(f"there are {max(queries, keys):,} tokens; a worksheet takes at most {MOST_TOKENS}")
    cells = weights + max(queries, keys) * widths + 5 * heads * queries * keys
    if cells > MOST_CELLS:
        raise ValueError(
            f"this worksheet would have about {cells:,} cells, and the limit is {MOST_CELLS:,}; "
            "use fewer tokens or heads, or a smaller width"
        )


def compute(example: Example) -> dict[str, Matrix]:
    """Every step in float64, by name. A head's steps are [heads, queries, columns]."""

    def project(x: Matrix, letter: str) -> Matrix:
        result = np.empty((len(x), example.weights[f"W_{letter}"].shape[1]))
        _core.project(x, example.weights[f"W_{letter}"], example.weights.get(f"b_{letter}"), result)
        return result

    def by_head(matrix: Matrix, heads: int) -> Matrix:
        return matrix.reshape(len(matrix), heads, -1).transpose(1, 0, 2)

    values = {letter: project((example.input if letter == "Q" else example.keys).matrix, letter) for letter in "QKV"}
    for letter in "QK":
        values[f"rotated {letter}"] = values[letter].copy()
        if example.rope:
            _core.rotate(values[f"rotated {letter}"], values["Q"].shape[1] // example.heads)
    q = by_head(values["rotated Q"], example.heads)
    k, v = by_head(values["rotated K"], example.kv_heads), by_head(values["V"], example.kv_heads)

    masked, shape = Options(mask=example.visible), (example.heads, *example.visible.shape)
    of_all, of_visible = np.empty((2, 3, *shape))
    _core.trace(q, k, Options(), of_all)
    _core.trace(q, k, masked, of_visible)
    weights, statistics = np.empty(shape), np.empty((*shape[:2], 2))
    _core.Call(q, k, None, masked, reference=True).forward(weights, None, statistics)
    joined = np.empty((shape[1], example.heads * v.shape[-1]))
    _core.Call(q, k, v, masked, reference=True).forward(by_head(joined, example.heads), None, None)
    output = project(joined, "O")
    if not all(np.abs(array).max() < 1e300 for array in (*values.values(), of_all[0], output)):
        raise ValueError("the input is so large that its products pass what a spreadsheet can hold; scale it down")
    return values | {
        "scores": of_all[0],
        "scaled": of_all[1],
        "mask": of_visible[1],
        # A spreadsheet's maximum of no numbers is 0.
        "maximum": np.nan_to_num(statistics[..., :1], neginf=0),
        "exponentials": of_visible[2],
        "sum": statistics[..., 1:],
        "weights": weights,
        "heads": by_head(joined, example.heads),
        "concatenation": joined,
        "output": output,
    }
