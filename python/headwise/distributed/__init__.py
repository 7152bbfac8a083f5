"""Attention on one sequence that is split between the ranks of a `torch.distributed` group."""

from ._attention import attention
from ._sharding import gather, shard

__all__ = ["attention", "gather", "shard"]
