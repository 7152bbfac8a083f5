"""The mask function: it passes a pattern on as options, so that no queries × keys mask is built."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._options import Options
from ..torch import _ops, _tensors
from ._patterns import recognise


class LazyMask(Tensor):
    """Eager attention's float mask, built only if something other than Headwise touches it.

    So a model that edits its mask, or does some attention of its own, still gets what it expects.
    """

    _options: Options
    _build: Callable[[], Tensor]
    _dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        options: Options,
        build: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyMask":
        mask: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask._options, mask._build, mask._dense = options, build, None
        return mask

    @property
    def options(self) -> Options:
        """Once the dense mask exists it may have been changed in place, so it is the one that counts."""
        return self._options if self._dense is None else Options(bias=self._dense)

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = self._build().contiguous()
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={list(self.shape)}, dtype={self.dtype})"


@functools.cache
def _has_only_its_own_attention(config_module: str) -> bool:
    """transformers accepts any registered name for such a model, and then never calls it."""
    modeling = sys.modules.get(config_module.replace("configuration_", "modeling_"))
    if modeling is None or modeling.__name__ == config_module or hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        return False
    return any(
        inspect.isclass(x) and x.__module__ == modeling.__name__ and "Attention" in name
        for name, x in vars(modeling).items()
    )


def _ignores_headwise(config_module: str) -> bool:
    ignores = _has_only_its_own_attention(config_module)
    if ignores:
        _tensors.fall_back(
            f"the {config_module.rpartition('configuration_')[2]} model does not call registered attention functions"
        )
    return ignores


_ignores_headwise._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if attention_mask is None:
        return None
    padding: Tensor = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return padding[:, None, None, kv_offset : kv_offset + kv_length].bool()


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the keyword arguments of transformers' own mask functions."""
    mask: Tensor | None
    if _ignores_headwise(type(arguments.get("config")).__module__):
        mask = masking_utils.eager_mask(**arguments)
        return mask
    # A compiler cannot carry a LazyMask. A static cache, whose offset is a tensor, is made to be compiled.
    static = isinstance(arguments.get("q_offset"), Tensor) and arguments["q_length"] == 1
    device = arguments.get("device", "cpu")
    if static or _ops.is_being_watched() or _tensors.device_obstacle(like := torch.empty(0, device=device)):
        mask = masking_utils.sdpa_mask(**arguments)
        return mask

    q_offset, kv_offset = int(arguments.get("q_offset", 0)), int(arguments.get("kv_offset", 0))
    arguments |= {
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    options = recognise(arguments.get("mask_function", masking_utils.causal_mask_function))
    if options is None or (
        options.segments is not None and (q_offset, kv_offset, options.segments.shape[-1]) != (0, 0, shape[3])
    ):
        options = Options(mask=masking_utils.sdpa_mask(**arguments))
    else:
        options = options._replace(
            mask=_padding(arguments.get("attention_mask"), shape[3], kv_offset), offset=q_offset - kv_offset
        )
    return LazyMask(
        options,
        functools.partial(masking_utils.eager_mask, **arguments),
        shape,
        arguments.get("dtype", torch.float32),
        like.device,
    )
