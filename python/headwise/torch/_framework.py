"""The engine's `Framework`, for PyTorch's tensors."""

from ._dispatch import attend
from ._layer import run_layer
from ._quantized import dequantize, quantize
from ._tensors import as_array, as_seed, check_input, empty, is_scalar

__all__ = ["as_array", "as_seed", "attend", "check_input", "dequantize", "empty", "is_scalar", "quantize", "run_layer"]
