"""The custom-operator library."""

import ctypes
from typing import Any

from .._engine import hooks
from .._engine.plugins import FOLDER, PLUGIN_SUFFIX, count_calls_of

_LIBRARY = FOLDER / "lib" / f"libheadwise_onnxruntime{PLUGIN_SUFFIX}"


def library_path() -> str:
    """The custom-operator library, for `SessionOptions.register_custom_ops_library`."""
    if not _LIBRARY.is_file():
        raise RuntimeError(f"{_LIBRARY} is missing; install Headwise again")
    count_calls_of(_LIBRARY, "headwise_onnxruntime_calls")
    return str(_LIBRARY)


class _CallRecord(ctypes.Structure):
    """As in the plug-in's operators.h."""

    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in ("batch", "heads", "key_heads", "queries", "keys", "size", "tokens", "padding")
        ),
        ("seconds", ctypes.c_double),
    )


def _tell_profiles(call: Any) -> None:
    for profile in hooks.profiles:
        profile.note_session_call(call.contents)


_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.POINTER(_CallRecord))(_tell_profiles)


def observe_calls() -> None:
    """Has the plug-in tell `hooks.profiles` of its calls, or stop if there are none."""
    ctypes.CDLL(library_path()).headwise_onnxruntime_observe(_OBSERVER if hooks.profiles else None)
