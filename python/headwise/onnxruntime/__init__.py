"""Headwise's attention inside ONNX Runtime."""

from ._files import convert
from ._library import library_path
from ._session import InferenceSession

__all__ = ["InferenceSession", "convert", "library_path"]
