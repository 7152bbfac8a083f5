"""Loads the back end into llama-cpp-python's ggml, and takes it out again."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._engine.plugins import count_calls_of
from .._io.files import StrPath
from . import _headers
from ._build import build_backend

_lock = threading.Lock()
_registry: int | None = None


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """The package holds several copies of ggml. Only the one behind libllama has the registry that is read."""
    import llama_cpp

    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def _installed_headers() -> _headers.Headers:
    version = _ggml("ggml_version", ctypes.c_char_p)().decode().partition("-")[0]
    last = _headers.remembered()
    return last if last is not None and last.version == version else _headers.of_python_package()


@functools.cache
def _default_to_fused_attention() -> None:
    """`Llama` turns it off unless asked, and Headwise would never run. A GPU may lack it, so there it is left."""
    import llama_cpp

    stock: Callable[..., None] = llama_cpp.Llama.__init__

    @functools.wraps(stock)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        if _registry is not None and not (keywords.get("n_gpu_layers") and llama_cpp.llama_supports_gpu_offload()):
            keywords.setdefault("flash_attn", True)
        stock(self, *arguments, **keywords)

    llama_cpp.Llama.__init__ = initialize


def enable(source: StrPath | None = None) -> None:
    """Run the attention of every `Llama` and context made from now on in Headwise.

    The first call compiles the back end. `source` is the llama.cpp tree that llama-cpp-python was built from, if that
    was not its release on PyPI.
    """
    global _registry
    with _lock:
        if _registry is not None:
            return
        backend = build_backend(_installed_headers() if source is None else _headers.of_tree(Path(source)))
        count_calls_of(backend, "headwise_ggml_calls")
        _registry = _ggml("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(backend))
        if _registry is None:
            raise RuntimeError(
                "the back end was built for another ggml than llama-cpp-python's. Run `headwise llama build`, with "
                "--source TREE if llama-cpp-python was built from a llama.cpp of your own"
            )
        _default_to_fused_attention()


def disable() -> None:
    """Leave what is made from now on to llama.cpp. Contexts that exist keep Headwise."""
    global _registry
    with _lock:
        if _registry is not None:
            _ggml("ggml_backend_unload", None, ctypes.c_void_p)(_registry)
            _registry = None
