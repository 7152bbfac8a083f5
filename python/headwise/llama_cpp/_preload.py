"""The prebuilt library that takes the place of ggml's own attention."""

from pathlib import Path

from .._engine.plugins import FOLDER

#: Only Linux has it.
LIBRARY = FOLDER / "lib" / "libheadwise_preload.so"


def library_path() -> Path:
    if not LIBRARY.is_file():
        raise RuntimeError("the preloaded library is for Linux alone; use `headwise llama build --source TREE` here")
    return LIBRARY.resolve()
