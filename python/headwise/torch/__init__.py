"""Drop-in replacements for PyTorch's attention."""

from ._multihead import MultiheadAttention, convert
from ._sdpa import scaled_dot_product_attention

__all__ = ["MultiheadAttention", "convert", "scaled_dot_product_attention"]
