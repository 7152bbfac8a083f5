"""PyTorch's own attention, and which of its two CPU paths a call takes."""

from collections.abc import Callable

import torch
from torch import Tensor

#: Not by its name in `torch.nn.functional`, to which users assign Headwise's function.
stock_attention: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention


def has_fused_operator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, shares_heads: bool
) -> bool:
    """Without one, PyTorch takes its math path, which builds all the scores, in float32 or wider."""
    if dropout > 0 or not q.dim() == k.dim() == v.dim() == 4:
        return False
    if mask is not None and (mask.requires_grad or mask.dim() == 3):
        return False
    is_alike = q.shape[0] == k.shape[0] == v.shape[0] and q.shape[3] == v.shape[3] and k.shape[1] == v.shape[1]
    return is_alike and (shares_heads or q.shape[1] == k.shape[1]) and q.stride(3) == k.stride(3) == v.stride(3) == 1
