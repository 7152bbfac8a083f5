"""PyTorch's own attention."""

from collections.abc import Callable

import torch
from torch import Tensor

#: Not by its name in `torch.nn.functional`, to which users assign Headwise's function.
stock_attention: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
