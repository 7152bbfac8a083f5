"""The prebuilt library that takes the place of ggml's own attention."""

import ctypes
import sys
from pathlib import Path

from .._engine.plugins import FOLDER, count_calls_of

#: Only Linux has it.
LIBRARY = FOLDER / "lib" / "libheadwise_preload.so"


def library_path() -> Path:
    if not LIBRARY.is_file():
        raise RuntimeError("the preloaded library is for Linux alone; use `headwise llama build --source TREE` here")
    return LIBRARY.resolve()


def load(path: Path | None) -> ctypes.CDLL:
    """None is the process itself, with whatever it has preloaded."""
    count_calls_of(path, "headwise_ggml_calls")
    return ctypes.CDLL(None if path is None else str(path))


def already_preloaded() -> ctypes.CDLL | None:
    """As under `headwise llama run -- python`."""
    return load(None) if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "headwise_ggml_attach") else None
