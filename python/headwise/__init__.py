"""Exact multi-head attention. The modules `torch`, `transformers`, `keras` and `distributed` adapt it."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from ._attention import attention, attention_weights
from ._capture import capture
from ._fallback import FallbackWarning
from ._head_stats import head_stats
from ._layer import KVCache, MultiHeadAttention
from ._model import Model
from ._runtime import call_counts, get_num_threads, set_num_threads
from ._worksheet import write_worksheet

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "KVCache",
    "Model",
    "MultiHeadAttention",
    "attention",
    "attention_weights",
    "call_counts",
    "capture",
    "get_num_threads",
    "head_stats",
    "set_num_threads",
    "write_worksheet",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("torch", "transformers", "keras", "distributed"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
