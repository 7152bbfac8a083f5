"""A padded batch's real tokens as one row, and the mask that tells attention where each text starts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._engine.options import Options
from ._lazy_tensor import LazyTensor


class Packing:
    """From `[batch, length, ...]` to `[1, tokens, ...]` and back. `kept` is `[batch, length]` booleans."""

    def __init__(self, kept: Tensor, device: torch.device) -> None:
        self.shape, self.index = kept.shape, kept.flatten().nonzero().squeeze(1).to(device)

    def packed(self, x: Tensor) -> Tensor:
        """`x` may have one row for the whole batch."""
        index = self.index if len(x) == self.shape[0] else self.index % self.shape[1]
        return x.flatten(0, 1).index_select(0, index).unsqueeze(0)

    def padded(self, x: Tensor) -> Tensor:
        """With zeros at the padding."""
        rows = x.new_zeros(self.shape.numel(), *x.shape[2:]).index_add_(0, self.index.to(x.device), x.squeeze(0))
        return torch.unflatten(rows, 0, self.shape)


class PackedTexts(NamedTuple):
    """What attention is told in place of the mask of a padded batch."""

    packing: Packing
    #: For a ragged call, or None if only the padded batch can express the pattern.
    options: Options | None
    padded_mask: Tensor


def _refuse_reading() -> Tensor:
    raise ValueError("a layer reads the attention mask itself")


def _has_gaps(real: Tensor) -> bool:
    beginnings = real & ~functional.pad(real[:, :-1], (1, 0))
    return bool((beginnings.sum(1) > 1).any())


def packed_mask(real: Tensor, kept: Tensor, mask: Tensor, pattern: Options) -> LazyTensor:
    """`kept` adds to `real` the padding that a head reads. `pattern` is what `mask` means."""
    # A window counts the padding inside a text. And only the CPU has ragged kernels.
    has_window = pattern.left is not None or pattern.right is not None
    is_ragged = mask.is_cpu and torch.equal(kept, real) and not (has_window and _has_gaps(real))
    starts = functional.pad(real.sum(1).cumsum(0), (1, 0))
    options = pattern._replace(mask=None, offset=None, query_starts=starts) if is_ragged else None
    texts = PackedTexts(Packing(kept, mask.device), options, mask)
    tokens = len(texts.packing.index)
    return LazyTensor(texts, _refuse_reading, (1, 1, tokens, tokens), mask.dtype, mask.device)


def texts_of(mask: Any) -> PackedTexts | None:
    return mask.compact if isinstance(mask, LazyTensor) and isinstance(mask.compact, PackedTexts) else None
