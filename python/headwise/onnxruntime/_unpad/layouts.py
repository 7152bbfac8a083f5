"""Where a tensor has its tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

import onnx_ir as ir

from .._shapes import Size, shape_of


class KeepPaddingError(Exception):
    """Why the padding cannot be left out."""


class Axis(Enum):
    BATCH = 0
    LENGTH = 1


#: The shape of a tensor that has numbers for each token. It has each `Axis` once, and its other sizes are fixed.
Layout = tuple[int | Axis, ...]


def are_fixed(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def token_axes(layout: Layout) -> list[int]:
    return [layout.index(axis) for axis in Axis]


@dataclass
class Layouts:
    """Those of a graph's values, as far as they are known."""

    opset: int
    #: The batch's two sizes, as `shape_of` gives them.
    sizes: list[Size]
    known: dict[ir.Value, Layout] = field(default_factory=dict)

    def of(self, value: ir.Value | None) -> Layout | None:
        return None if value is None else self.known.get(value)

    def padded_shape(self, layout: Layout) -> list[Size]:
        return [self.sizes[size.value] if isinstance(size, Axis) else size for size in layout]

    def recognize(self, value: ir.Value) -> None:
        """Any tensor of [batch, length, ...] can be packed, however it was computed."""
        shape = shape_of(value) or []
        if shape[:2] == self.sizes and are_fixed(shape[2:]):
            self.known[value] = (*Axis, *(size for size in shape[2:] if isinstance(size, int)))
