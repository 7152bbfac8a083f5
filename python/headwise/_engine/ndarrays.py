"""The engine on NumPy arrays: the `Framework` functions."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from . import hooks
from .blocks import shape_of_bytes, shape_of_numbers
from .options import TABLE, Options
from .scalars import signed_seed

_READABLE = frozenset(map(np.dtype, ("float32", "float64", "float16", "bool", "int32", "int64")))


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """NumPy has none of its own; this is the one from ml_dtypes."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def check_input(name: str, array: Any, kind: str | None = None) -> NDArray[Any]:
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a {type(array).__name__}; expected a plain NumPy array, like the other inputs")
    if kind is not None:
        return array if array.strides[-1:] == (1,) else array.copy()
    if array.dtype in _READABLE:
        return array if array.flags.aligned else array.copy()
    if _is_bfloat16(array.dtype):
        return array.view(np.uint16)
    if not array.dtype.isnative:
        return check_input(name, array.astype(array.dtype.newbyteorder()))
    raise TypeError(f"{name} has the unsupported type {array.dtype}")


def from_python(name: str, value: Any) -> NDArray[Any]:
    """An option that is not an array yet."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is not an array of numbers: {error}") from None
    kind = TABLE[name].kind if name in TABLE else None
    if kind == "reals":
        return array.astype(np.float64) if array.dtype.kind in "iu" else array
    return array.astype(np.bool_ if kind == "booleans" else np.int64) if array.size == 0 else array


def as_array(name: str, value: Any, like: Any) -> NDArray[Any]:
    array = value if isinstance(value, np.ndarray) else from_python(name, value)
    if array.dtype.kind in "iu" and array.dtype not in _READABLE:
        array = np.minimum(array, 2**63 - 1) if array.dtype == np.uint64 else array
        array = np.asarray(array, np.int64)
    return check_input(name, array)


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def as_seed(seed: Any, like: Any = None) -> int:
    return secrets.randbits(63) if seed is None else signed_seed(seed)


def empty(shape: Sequence[int], like: NDArray[Any]) -> NDArray[Any]:
    return np.empty(shape, like.dtype.newbyteorder("=") if not like.dtype.isnative else like.dtype)


def quantize(x: NDArray[Any], kind: str) -> NDArray[np.uint8]:
    data = np.empty(shape_of_bytes(x.shape, kind), np.uint8)
    _core.quantize(check_input("x", x), data, kind)
    return data


def dequantize(data: NDArray[np.uint8], kind: str) -> NDArray[np.float32]:
    numbers = np.empty(shape_of_numbers(data.shape, kind), np.float32)
    _core.dequantize(check_input("data", data, kind), numbers, kind)
    return numbers


def run_layer(call: Any, cache: Any, return_weights: bool) -> Any:
    return call.forward(cache, return_weights)


def attend(q: Any, k: Any, v: Any, options: Options, want_lse: bool, rows: Any = None) -> tuple[Any, Any]:
    if options.dropout > 0 and options.seed is None:
        options = options._replace(seed=as_seed(None))
    if hooks.observers and v is not None and (observer := hooks.observer.get()):
        return observer.attend(attend, q, k, v, options, want_lse)
    values = None if v is None else check_input("v", v, options.value_kind)
    selected = None if rows is None else rows.tolist()
    call = _core.Call(check_input("q", q), check_input("k", k, options.key_kind), values, options, selected)
    output = empty(call.output_shape, q)
    lse = np.empty(output.shape[:-1], np.float64 if output.itemsize == 8 else np.float32) if want_lse else None
    call.forward(check_input("output", output), lse, None)
    return output, lse
