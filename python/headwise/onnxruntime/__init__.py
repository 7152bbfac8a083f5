"""Headwise's attention inside ONNX Runtime."""

from ._files import convert
from ._session import InferenceSession, library_path

__all__ = ["InferenceSession", "convert", "library_path"]
