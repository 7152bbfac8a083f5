"""Finds the functions for a kind of array. PyTorch's are imported only when a tensor arrives."""

import sys
from typing import Any

import numpy as np

from . import _numpy
from ._options import Framework


def framework_of(name: str, array: Any) -> Framework:
    if isinstance(array, np.ndarray):
        return _numpy
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        import headwise.torch._tensors as tensors

        return tensors
    raise TypeError(f"{name} is a {type(array).__name__}; expected a NumPy array or a PyTorch tensor")
