"""Whether the installed PyTorch can be served."""

import torch

from .._engine.hosts import too_old_reason

#: Why not, or None. Nothing has been checked on older releases, so their calls run on PyTorch's own operations.
TOO_OLD = too_old_reason("torch", torch.__version__)
