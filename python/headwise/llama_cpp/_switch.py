"""Puts Headwise into llama-cpp-python's ggml, and takes it out again."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._engine.plugins import count_calls_of
from .._io.files import StrPath
from .._io.log import log
from . import _headers, _preload
from ._build import build_backend

_lock = threading.Lock()
_preloaded = _preload.already_preloaded()
#: What `disable` calls. None while the switch is off.
_undo: Callable[[], Any] | None = None


@functools.cache
def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """The package holds several copies of ggml. Only the one behind libllama has the registry that is read."""
    import llama_cpp

    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def _installed_headers() -> _headers.Headers:
    version = ggml_function("ggml_version", ctypes.c_char_p)().decode().partition("-")[0]
    last = _headers.remembered()
    return last if last is not None and last.version == version else _headers.of_python_package()


@functools.cache
def _default_to_fused_attention() -> None:
    """`Llama` turns it off unless asked, and Headwise would never run. A GPU may lack it, so there it is left."""
    import llama_cpp

    stock: Callable[..., None] = llama_cpp.Llama.__init__

    @functools.wraps(stock)
    def initialize(self: Any, *arguments: Any, **keywords: Any) -> None:
        has_gpu_layers = keywords.get("n_gpu_layers") and llama_cpp.llama_supports_gpu_offload()
        if _undo is not None and not keywords.setdefault("flash_attn", not has_gpu_layers):
            log.warning("headwise: idle: this model's flash_attn is False")
        stock(self, *arguments, **keywords)

    llama_cpp.Llama.__init__ = initialize


def _attach(library: ctypes.CDLL) -> bool:
    attach = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)(("headwise_ggml_attach", library))
    arguments = ggml_function("llama_decode", None), library is _preloaded
    if attach(*arguments):
        return True
    ggml_function("llama_backend_init", None)()  # Some builds load their CPU library only now.
    return bool(attach(*arguments))


def _attach_prebuilt() -> Callable[[], Any] | None:
    """Returns how to undo it, or None if this ggml cannot be reached so."""
    library = _preloaded or (_preload.load(_preload.LIBRARY.resolve()) if _preload.LIBRARY.is_file() else None)
    if library is None:
        return None
    is_reached = _attach(library)
    library.headwise_ggml_serve_new_contexts(is_reached)
    return functools.partial(library.headwise_ggml_serve_new_contexts, False) if is_reached else None


def _load_backend(source: StrPath | None) -> Callable[[], Any]:
    """Returns how to undo it."""
    backend = build_backend(_installed_headers() if source is None else _headers.of_tree(Path(source)))
    count_calls_of(backend, "headwise_ggml_calls")
    registry = ggml_function("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(backend))
    if registry is None:
        raise RuntimeError(
            "the back end was built for another ggml than llama-cpp-python's. Run `headwise llama build`, with "
            "--source TREE if llama-cpp-python was built from a llama.cpp of your own"
        )
    return functools.partial(ggml_function("ggml_backend_unload", None, ctypes.c_void_p), registry)


def enable(source: StrPath | None = None) -> None:
    """Run the attention of every `Llama` and context made from now on in Headwise.

    On Linux this needs nothing else. Elsewhere, or with `source`, the first call compiles a back end. `source` is the
    llama.cpp tree that llama-cpp-python was built from.
    """
    global _undo
    with _lock:
        if _undo is None:
            _undo = (_attach_prebuilt() if source is None else None) or _load_backend(source)
            _default_to_fused_attention()


def disable() -> None:
    """Leave what is made from now on to llama.cpp. Contexts that exist keep Headwise."""
    global _undo
    with _lock:
        if _undo is None and _preloaded is not None:  # It has served everything so far.
            _undo = _attach_prebuilt()
        if _undo is not None:
            _undo()
            _undo = None
