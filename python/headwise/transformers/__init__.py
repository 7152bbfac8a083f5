"""Importing this enables `attn_implementation="headwise"` in transformers."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers import __version__ as _version

from .._engine.hosts import warn_if_too_old as _warn_if_too_old
from ._attention import attention_forward as _attention_forward
from ._batching import patch_batching as _patch_batching
from ._cache import Cache
from ._cache import patch_generation as _patch_generation
from ._loading import patch_loading as _patch_loading
from ._masks import make_mask as _make_mask
from ._unpad import unpad

__all__ = ["Cache", "unpad"]

_warn_if_too_old("transformers", _version)
AttentionInterface.register("headwise", _attention_forward)
# Without a mask function of the same name, transformers would drop the padding.
AttentionMaskInterface.register("headwise", _make_mask)
_patch_loading()
_patch_generation()
_patch_batching()
