"""NumPy's files and arrays."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._engine.ndarrays import as_array

#: NumPy arrays and, for text, `_core.Texts`.
Arrays = dict[str, Any]


def is_numpy_file(path: Path) -> bool:
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    with path.open("rb") as stream:
        return stream.read(6) == b"\x93NUMPY"


def numeric(name: str, value: Any) -> NDArray[Any]:
    """`value` in a type that the C++ library reads."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; pad them with zeros") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} has the type {array.dtype}; expected numbers, or a list of strings")
    return as_array(name, array.astype(np.float64) if array.itemsize > 8 else array, None)


def select(arrays: Mapping[str, Any], wanted: list[str]) -> tuple[dict[str, str], list[str]]:
    """The key of each wanted array that is there, in any case, and the keys that are left over."""
    folded = {str(key).lower(): key for key in arrays if key not in wanted}
    keys = {name: name if name in arrays else folded.get(name.lower()) for name in wanted}
    if keys[wanted[0]] is None and "x" not in wanted:
        keys[wanted[0]] = folded.get("x")
    found = {name: key for name, key in keys.items() if key is not None}
    return found, [key for key in arrays if key not in found.values()]


def read_numpy_file(path: Path, wanted: list[str]) -> dict[str, Any]:
    """Its arrays, with None for those that are not wanted: they may be pickles, or large."""
    name = "it"
    try:
        with path.open("rb") as stream:
            if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is not a NumPy file")
            stream.seek(0)
            content = np.load(stream, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {"x": content}
            arrays = dict.fromkeys(content.files)
            for name in select(arrays, wanted)[0].values():
                arrays[name] = content[name]
            return arrays
    except MemoryError:
        raise ValueError(f"{path} cannot be read: {name} is larger than this machine's memory") from None
    except (
        ValueError,
        EOFError,
        SyntaxError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
    ) as error:
        pickled = f"{name} holds Python objects, which are never unpickled; save arrays of numbers"
        raise ValueError(f"{path} cannot be read: {pickled if 'allow_pickle' in str(error) else error}") from None
