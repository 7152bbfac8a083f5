"""Leaves a batch's padding out of a model whose attention is ours.

A tensor of [batch, length, ...] is packed into [1, tokens, ...]. An operator that treats each token alone gives the
same numbers for the packed tokens, and attention is told where each one stood. `analysis.py` shows that no other
operator reads the padding's results. Whether the masks really hide the padding is seen in their numbers, as the model
runs: a sequence for which they do not is computed whole.
"""

import onnx_ir as ir

from .._graph import opset_of
from .._inference import infer_shapes
from .analysis import analyse, batch_inputs
from .layouts import KeepPaddingError
from .packing import pack

__all__ = ["KeepPaddingError", "batch_inputs", "leave_out_padding"]


def leave_out_padding(model: ir.Model) -> None:
    """In place. If it raises `KeepPaddingError`, the model computes what it did before."""
    if (opset := opset_of(model)) < 11:
        raise KeepPaddingError(f"its opset, {opset}, is too old")
    infer_shapes(model, opset)
    pack(model, analyse(model))
