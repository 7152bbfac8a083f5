"""Headwise's attention inside ONNX Runtime."""

from . import _compat  # noqa: F401  # It must be the first to import onnx_ir.
from ._files import convert
from ._library import library_path
from ._session import InferenceSession
from ._switch import disable, enable

__all__ = ["InferenceSession", "convert", "disable", "enable", "library_path"]
