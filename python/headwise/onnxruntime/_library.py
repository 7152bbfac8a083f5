"""The custom-operator library."""

from .._engine.plugins import FOLDER, PLUGIN_SUFFIX, count_calls_of

_LIBRARY = FOLDER / "lib" / f"libheadwise_onnxruntime{PLUGIN_SUFFIX}"


def library_path() -> str:
    """The custom-operator library, for `SessionOptions.register_custom_ops_library`."""
    if not _LIBRARY.is_file():
        raise RuntimeError(f"{_LIBRARY} is missing; install Headwise again")
    count_calls_of(_LIBRARY, "headwise_onnxruntime_calls")
    return str(_LIBRARY)
