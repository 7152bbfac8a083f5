"""Drop-in replacements for PyTorch's attention."""

from ._compat import UNSUPPORTED as _UNSUPPORTED

try:
    from ._multihead import MultiheadAttention, convert
    from ._sdpa import scaled_dot_product_attention
    from ._switch import disable, enable, enabled
except (ImportError, AttributeError) as _error:
    if _UNSUPPORTED:
        raise ImportError(_UNSUPPORTED) from _error
    raise

__all__ = ["MultiheadAttention", "convert", "disable", "enable", "enabled", "scaled_dot_product_attention"]
