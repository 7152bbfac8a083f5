"""Which rows of a padded batch run together, and on which columns."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: A decoder only projects each of its encoder's tokens to a key and a value, about this share of a token's work.
_ENCODER_TOKEN = 1 / 6
#: A model may take a single token for a step of generation.
_SHORTEST = 2


class Group(NamedTuple):
    #: Rising indices into the batch.
    rows: Tensor
    #: `[rows, length]`: for each row, a run of neighbouring columns. So the distances between its tokens stay the same.
    columns: Tensor
    #: How many of its encoder's tokens a decoder keeps.
    encoder_length: int


def call_cost(model: Any) -> float:
    """What one more call of `model` costs, in tokens. "Packing and groups" in docs/unpad.md says more."""
    weight = next(model.parameters(), None)
    if weight is not None and not weight.is_cpu:  # A call launches every kernel again, or fetches offloaded weights.
        return 4096
    width, depth = getattr(model.config, "hidden_size", 768), getattr(model.config, "num_hidden_layers", 12)
    # A call reads all weights and runs all Python once. More threads speed up only the tokens.
    cost = 16 + 1e6 / width**2
    if torch.is_grad_enabled():  # It also adds a gradient to each weight, and a dense one to the table of embeddings.
        cost += 2 * getattr(model.config, "vocab_size", 0) / (width * depth)
    return float(cost * torch.get_num_threads())


def ends_of(needed: Tensor) -> Tensor:
    """One past each row's last true column."""
    return (needed * torch.arange(1, needed.shape[1] + 1, device=needed.device)).amax(1)


def _cheapest_cuts(sizes: list[tuple[int, int]], cost: float) -> list[int]:
    """The bounds of the groups among sorted rows, whose `sizes` are their own length and their encoder's."""
    bounds = [0, *itertools.accumulate(len(list(rows)) for _, rows in itertools.groupby(sizes))]
    best: list[tuple[float, list[int]]] = [(0, [0])]  # For the rows before each bound.
    for last, end in enumerate(bounds[1:], 1):
        choices, length, encoder_length = [], 0, 0
        for first in reversed(range(last)):
            own, encoded = sizes[bounds[first]]
            length, encoder_length = max(length, own), max(encoder_length, encoded)
            tokens = (end - bounds[first]) * (length + encoder_length * _ENCODER_TOKEN)
            choices.append((best[first][0] + cost + tokens, first))
        total, first = min(choices)
        best.append((total, [*best[first][1], end]))
    return best[-1][1]


def plan_groups(needed: Tensor, starts: Tensor, encoder_lengths: Tensor, cost: float) -> list[Group]:
    """The groups with the least work, if a call costs `cost` tokens. All tensors are on the CPU.

    Each row keeps its columns from `starts` to the last that is `needed`, which is `[batch, length]` booleans.
    """
    width = needed.shape[1]
    lengths = (ends_of(needed) - starts).clamp(min=min(_SHORTEST, width))
    order = (lengths + encoder_lengths * _ENCODER_TOKEN).argsort(stable=True)
    sizes = list(zip(lengths[order].tolist(), encoder_lengths[order].tolist(), strict=True))
    groups = []
    for first, end in itertools.pairwise(_cheapest_cuts(sizes, cost)):
        rows = order[first:end].sort().values
        length = int(lengths[rows].max())
        columns = starts[rows, None].clamp(max=width - length) + torch.arange(length, device=starts.device)
        groups.append(Group(rows, columns, int(encoder_lengths[rows].max())))
    # The longest goes first, so that the others can reuse its memory.
    return groups[::-1]
