"""A padded batch's real tokens, and the moves between the two forms."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._engine.options import Options
from ._lazy import LazyTensor


def with_positions(real: Tensor, positions: Tensor) -> Tensor:
    """`real`, and true at `positions` too, which are `[batch or 1, count]`."""
    length = real.shape[1]
    return real | (torch.arange(length, device=real.device) == positions.to(real.device)[..., None] % length).any(1)


class Packing:
    """From `[batch, length, ...]` to `[1, tokens, ...]` and back. `real` is `[batch, length]` booleans.

    `pooled` is `[batch or 1, count]`: the positions that a head will read. They are kept even if they are padding.
    """

    def __init__(self, real: Tensor, pooled: Tensor | None) -> None:
        self.real = self.kept = real
        if pooled is not None:
            kept = with_positions(real, pooled)
            self.kept = real if torch.equal(kept, real) else kept
        self.index = self.kept.flatten().nonzero().squeeze(1)
        self.starts = functional.pad(real.sum(1).cumsum(0), (1, 0))

    def has_gaps(self) -> bool:
        """Whether there is padding inside a text."""
        beginnings = self.real & ~functional.pad(self.real[:, :-1], (1, 0))
        return bool((beginnings.sum(1) > 1).any())

    def packed(self, x: Tensor) -> Tensor:
        """`x` may have one row for the whole batch."""
        index = self.index if len(x) == len(self.real) else self.index % self.real.shape[1]
        return x.flatten(0, 1).index_select(0, index).unsqueeze(0)

    def padded(self, x: Tensor) -> Tensor:
        """With zeros at padding."""
        rows = x.new_zeros(self.real.numel(), *x.shape[2:]).index_add_(0, self.index, x.squeeze(0))
        return torch.unflatten(rows, 0, self.real.shape)


class PackedTexts(NamedTuple):
    """What attention is told in place of the mask of a padded batch."""

    packing: Packing
    #: For a ragged call, or None if only the padded batch can express the pattern.
    options: Options | None
    padded_mask: Tensor


def _refuse_reading() -> Tensor:
    raise ValueError("a layer reads the attention mask itself")


def packed_mask(packing: Packing, mask: Tensor, pattern: Options) -> LazyTensor:
    # A window counts the padding inside a text. And only the CPU has ragged kernels.
    has_window = pattern.left is not None or pattern.right is not None
    is_ragged = mask.is_cpu and packing.kept is packing.real and not (has_window and packing.has_gaps())
    options = pattern._replace(mask=None, offset=None, query_starts=packing.starts) if is_ragged else None
    tokens = len(packing.index)
    texts = PackedTexts(packing, options, mask)
    return LazyTensor(texts, _refuse_reading, (1, 1, tokens, tokens), mask.dtype, mask.device)


def texts_of(mask: Tensor | None) -> PackedTexts | None:
    return mask.compact if isinstance(mask, LazyTensor) and isinstance(mask.compact, PackedTexts) else None
