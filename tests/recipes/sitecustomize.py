"""Run at the start of every Python that has this folder on its path, and so in worker processes too."""

import torch

# timm imports torchvision, whose build on PyPI cannot load its operators beside PyTorch's CPU build. It then fails to
# describe these two, which nothing here calls.
try:
    import torchvision
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision  # noqa: F401
