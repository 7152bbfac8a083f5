"""Runs the engine on a GPU: on PyTorch's current stream, with its allocator, and without ever waiting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core, _cuda
from .._options import Options

IS_EMULATED = _cuda.is_emulated()


def obstacle(index: int) -> str | None:
    return _cuda.obstacle(index)


# A compiler calls it once, while it traces.
obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_on_device(q: Tensor) -> bool:
    return q.is_cuda or (IS_EMULATED and q.is_cpu and q.dtype != torch.float64)


class Call:
    """As `_core.Call`."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor | None, options: Options, rows: Tensor | None, block: tuple[int, int, int]
    ) -> None:
        self._device = q.device
        if reason := obstacle(q.device.index or 0):
            raise RuntimeError(reason)
        seed = options.seed
        is_seed_on_device = isinstance(seed, Tensor) and seed.device == q.device
        options = options._replace(seed=None if seed is None else 0 if is_seed_on_device else int(seed))
        rows = None if rows is None else rows.long().contiguous()
        self._call = _core.DeviceCall(q, k, v, options, rows, seed.long() if is_seed_on_device else None, block)
        self.output_shape = self._call.output_shape
        # Values cannot be read without waiting, so the device checks them, as it does PyTorch's own indices.
        if rows is not None:
            torch._assert_async(((rows >= 0) & (rows < q.shape[-2])).all(), "rows holds an index past the queries")
        if options.segments is not None:
            ids = options.segments
            torch._assert_async((ids[..., 1:] >= ids[..., :-1]).all(), "segments has a row that decreases")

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
