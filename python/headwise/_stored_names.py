"""A pickle names the module that an object was defined in. These are the modules of 0.1.0 that have moved since."""

import sys

from ._engine import attention, layer
from ._models import model


def register() -> None:
    """For a model that holds `attention`, for a layer, and for the steps that `Model.train` reports."""
    sys.modules.update({"headwise._attention": attention, "headwise._layer": layer, "headwise._model": model})
    # The safe globals of `torch.load` go by this name, so it must be the one in the files.
    layer.MultiHeadAttention.__module__ = "headwise._layer"
