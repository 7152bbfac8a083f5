"""Tells PyTorch's `FlopCounterMode` what the operators cost."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from . import _ops


def _operations(named: Mapping[str, Any], output: Sequence[int], counts: tuple[int, int]) -> int:
    """As PyTorch counts its own: every pair of a query and a key, hidden or not. Sequences count as equally long."""
    keys = named["k"][-2]
    if named["block_table"] is not None:
        keys = named["block_table"][1] * named["k"][1]
    elif named["query_starts"] is not None:
        keys = named["k"][0] // max(named["query_starts"][0] - 1, 1)
    sizes = counts[0] * named["q"][-1] + (0 if named["v"] is None else counts[1] * output[-1])
    return int(2 * math.prod(output[:-1]) * keys * sizes)


def _forward(*shapes: Any, out_shape: Any) -> int:
    return _operations(_ops.bind(_ops.FORWARD, shapes), out_shape[0], (1, 1))


def _backward(*shapes: Any, out_shape: Any) -> int:
    named = _ops.bind(_ops.BACKWARD, shapes)
    return _operations(named, named["output"], (3, 2))


def register() -> None:
    flop_counter.register_flop_formula(torch.ops.headwise.attention)(_forward)
    flop_counter.register_flop_formula(torch.ops.headwise.attention_backward)(_backward)
