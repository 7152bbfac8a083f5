"""Importing this enables `attn_implementation="headwise"` in transformers."""

from ._version import TOO_OLD as _TOO_OLD

try:
    from transformers import AttentionInterface, AttentionMaskInterface

    from ._attention import attention_forward as _attention_forward
    from ._batching import patch_batching as _patch_batching
    from ._cache import Cache
    from ._cache import patch_cross_attention as _patch_cross_attention
    from ._generation import patch_generation as _patch_generation
    from ._loading import patch_loading as _patch_loading
    from ._masks import make_mask as _make_mask
    from ._unpad import unpad
except (ImportError, AttributeError) as _error:
    if _TOO_OLD:
        raise ImportError(_TOO_OLD) from _error
    raise

__all__ = ["Cache", "unpad"]

AttentionInterface.register("headwise", _attention_forward)
# Without a mask function of the same name, transformers would drop the padding.
AttentionMaskInterface.register("headwise", _make_mask)
_patch_loading()
if not _TOO_OLD:
    _patch_generation()
    _patch_cross_attention()
    _patch_batching()
