"""Drop-in replacements for PyTorch's attention."""

from ._version import TOO_OLD as _TOO_OLD

try:
    from ._multihead import MultiheadAttention, convert
    from ._sdpa import scaled_dot_product_attention
    from ._switch import disable, enable, enabled
except (ImportError, AttributeError) as _error:
    if _TOO_OLD:
        raise ImportError(_TOO_OLD) from _error
    raise

__all__ = ["MultiheadAttention", "convert", "disable", "enable", "enabled", "scaled_dot_product_attention"]
