"""Flash attention takes tensors with tokens before and after all the sequences, as when they are padded to one size."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import _compat


def _leaves_some_out(starts: Tensor, tokens: int) -> bool:
    """Starts that reach outside the tokens are left as they are, for the engine to name."""
    first, last = int(starts[0]), int(starts[-1])
    return first >= 0 and last <= tokens and (first, last) != (0, tokens)


def _between_ends(starts: Tensor, tokens: int) -> Tensor:
    return torch.cat([starts.new_zeros(1), starts, starts.new_full((1,), tokens)])


def placed(
    q: Tensor,
    k: Tensor,
    starts: tuple[Tensor, Tensor],
    key_lengths: Tensor | None,
    block_table: Tensor | None,
    alibi: Tensor | None,
) -> dict[str, Any]:
    """The options that place the sequences. Spare tokens join a sequence at each end that has no keys to see, so they
    are never read as keys, and their outputs and gradients are zeros."""
    query_starts, key_starts = starts
    if block_table is not None and key_lengths is None:
        key_lengths = key_starts.diff()
    ends = [(query_starts, q.shape[0])] + ([(key_starts, k.shape[0])] if block_table is None else [])
    are_lists = all(isinstance(x, Tensor) and x.dim() == 1 and len(x) > 0 for x, _ in ends)
    if are_lists and (_compat.is_traced() or any(_leaves_some_out(*end) for end in ends)):
        key_lengths = functional.pad(key_starts.diff() if key_lengths is None else key_lengths, (1, 1))
        query_starts = _between_ends(query_starts, q.shape[0])
        if block_table is None:
            key_starts = _between_ends(key_starts, k.shape[0])
        else:
            block_table = functional.pad(block_table, (0, 0, 1, 1))
        if alibi is not None and alibi.dim() == 2 and len(alibi) > 1:
            alibi = functional.pad(alibi, (0, 0, 1, 1))
    keys = {"key_starts": key_starts} if block_table is None else {"block_table": block_table}
    return {"query_starts": query_starts, "key_lengths": key_lengths, "alibi": alibi, **keys}
