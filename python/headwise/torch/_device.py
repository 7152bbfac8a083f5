"""Runs the engine on a GPU: on PyTorch's current stream, with its allocator, and without ever waiting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._engine import cuda
from .._engine.hosts import constant_when_compiled
from .._engine.options import Options
from . import _compat
from ._checks import assert_values

IS_EMULATED = cuda.is_emulated()


@constant_when_compiled
def _cuda_reason(index: int) -> str | None:
    return cuda.unsupported_reason(index)


@constant_when_compiled
def is_fallback_forced() -> bool:
    return _core.is_fallback_forced()


def unsupported_reason(
    q: Tensor, k: Tensor | None = None, v: Tensor | None = None, options: Options | None = None
) -> str | None:
    """Why there is no kernel for tensors like q, or for this call if the rest of it is given."""
    if _compat.UNSUPPORTED:
        return _compat.UNSUPPORTED
    if q.is_cpu:
        if is_fallback_forced():
            return "HEADWISE_FORCE_FALLBACK is set"
    elif not q.is_cuda or torch.version.hip:
        return f"the tensors are on {q.device.type}, for which Headwise has no kernels"
    elif reason := _cuda_reason(q.device.index):
        return f"the tensors are on cuda, and {reason}"
    elif q.dtype == torch.float64:
        return "the tensors are float64, which only the CPU kernels take"
    if k is None or options is None or not is_on_device(q):
        return None
    values = k if v is None else v
    if options.query_starts is not None:
        return "the sequences are ragged or paged, which only the CPU kernels take"
    if not q.dtype == k.dtype == values.dtype:
        return "k or v is quantized or of another type than q, which only the CPU kernels take"
    if any(x.dim() > 0 and x.shape[-1] > _core.MAX_DEVICE_HEAD_SIZE for x in (q, values)):
        return f"the head size is over {_core.MAX_DEVICE_HEAD_SIZE}, which only the CPU kernels take"
    return None


def is_on_device(q: Tensor) -> bool:
    """Whether the CUDA library takes it, or the tests' emulation of that."""
    return q.is_cuda or (IS_EMULATED and q.is_cpu and q.dtype != torch.float64)


class Call:
    """As `_core.Call`."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None, block: tuple[int, int, int]
    ) -> None:
        self._device = q.device
        if reason := cuda.unsupported_reason(q.device.index or 0):
            raise RuntimeError(reason)
        seed = options.seed
        is_seed_on_device = isinstance(seed, Tensor) and seed.device == q.device
        options = options._replace(seed=None if seed is None else 0 if is_seed_on_device else int(seed))
        rows = None if rows is None else rows.long().contiguous()
        self._call = _core.DeviceCall(q, k, v, options, rows, seed.long() if is_seed_on_device else None, block)
        self.output_shape = self._call.output_shape
        assert_values(q, options, rows)

    def _queue(self) -> tuple[Any, ...]:
        stream = 0 if IS_EMULATED else torch.cuda.current_stream(self._device).cuda_stream
        allocate = partial(torch.empty, dtype=torch.int64, device=self._device)
        return self._device.index or 0, stream, torch.are_deterministic_algorithms_enabled(), allocate

    def forward(self, output: Tensor, lse: Tensor | None, statistics: Tensor | None) -> None:
        self._call.forward(output, lse, statistics, self._queue())

    def backward(
        self, output: Any, statistics: Any, output_gradient: Any, lse_gradient: Any, gradients: Sequence[Any]
    ) -> None:
        self._call.backward((output, statistics, output_gradient, lse_gradient), tuple(gradients), self._queue())
