"""The process-wide switch: Headwise's kernels, registered as the CPU's kernels of PyTorch's own operators."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.compiler import config

from . import _attention, _layer, _ragged

#: Compiled graphs are cached on disk by their source, which is the same with the switch on and off.
_CACHE_TAG = "+headwise"

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []


def enable() -> None:
    """Run every CPU call of PyTorch's attention in this process on Headwise, whoever makes it."""
    with _lock:
        if _libraries:
            return
        library = torch.library.Library("aten", "IMPL")
        _libraries.append(library)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for part in (_attention, _layer, _ragged):
                part.register(library)
        config.cache_key_tag += _CACHE_TAG
        _forget_dispatch()


def disable() -> None:
    """Give PyTorch its own kernels back."""
    with _lock:
        if _libraries:
            _libraries.pop()._destroy()
            config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")
            _forget_dispatch()


def _forget_dispatch() -> None:
    """The compiler's own dispatcher remembers which kernel each operator had."""
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for the length of a `with` block. Afterwards the switch is as it was before."""
    restore = enable if _libraries else disable
    enable()
    try:
        yield
    finally:
        restore()
