"""The functions of the `flash_attn` package, with its signatures, on Headwise."""

import importlib.util as _util
import sys as _sys

from . import bert_padding, flash_attn_interface
from .bert_padding import index_first_axis, pad_input, unpad_input
from .flash_attn_interface import *  # noqa: F403

#: The release whose interface this is. Programs read it to learn which arguments exist.
__version__ = "2.8.3"

__all__ = ["bert_padding", "flash_attn_interface", "index_first_axis", "install", "pad_input", "unpad_input"]
__all__ += flash_attn_interface.__all__


def install() -> bool:
    """Let `import flash_attn` find this module, unless the real package is installed. Returns whether it does."""
    own = _sys.modules[__name__]
    if "flash_attn" not in _sys.modules and _util.find_spec("flash_attn") is None:
        _sys.modules["flash_attn"] = own
        _sys.modules["flash_attn.bert_padding"] = bert_padding
        _sys.modules["flash_attn.flash_attn_interface"] = flash_attn_interface
    return _sys.modules.get("flash_attn") is own
