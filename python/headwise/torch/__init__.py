"""Drop-in replacements for PyTorch's attention."""

from ._multihead import MultiheadAttention, convert
from ._sdpa import scaled_dot_product_attention
from ._switch import disable, enable, enabled

__all__ = ["MultiheadAttention", "convert", "disable", "enable", "enabled", "scaled_dot_product_attention"]
