"""The package's files that are not Python: the C library, its header, and the plug-ins."""

import ctypes
import sys
from pathlib import Path

from .. import _core
from . import hooks

#: An editable install keeps them beside the extension, and not beside the sources.
FOLDER = Path(_core.__file__).parent
PLUGIN_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
C_LIBRARY = FOLDER / "lib" / f"libheadwise_c{'.dylib' if sys.platform == 'darwin' else PLUGIN_SUFFIX}"


def count_calls_of(path: Path | None, function: str) -> None:
    """Adds a plug-in's counter to `call_counts`. That also keeps it loaded for as long as the process lasts."""
    counter = getattr(ctypes.CDLL(None if path is None else str(path)), function)
    counter.restype = ctypes.c_uint64
    hooks.plugin_calls[path] = counter
