"""Counts and times the calls under `profile`, shape by shape."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..._engine.options import ARRAYS, TABLE, Options, arrays_of
from ..bench.shapes import spelled
from .report import MOST_SHAPES, Profile, Shape

if TYPE_CHECKING:  # A program on ONNX Runtime may have no PyTorch.
    from torch import Tensor

    from .replay import Sample

#: Of the masks that are kept, to time each shape as it was called.
_MOST_BYTES = 256 << 20
#: A bias from here down stands for −∞.
_HIDING = -1e4
_PLAIN = ("seed", "offset", "offsets", "scale", "key_starts")
_NAMES = {"query_starts": "ragged", "block_table": "paged", "key_kind": "quantized", "value_kind": "quantized"}


def _labels(q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> tuple[str, str]:
    lengths: list[Any]
    if options.query_starts is None:
        heads, key_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in (q, k))
        batch, lengths = math.prod(q.shape[:-3]), [q.shape[-2], k.shape[-2]]
    else:
        heads, key_heads = q.shape[-2], k.shape[-2]
        batch, lengths = len(options.query_starts) - 1, [f"{len(q)} in all"] * 2
    given = [name for name, x in options._asdict().items() if (x is not None if name in ARRAYS else _is_set(x))]
    words = [_NAMES.get(name, TABLE[name].keyword) for name in given if name not in _PLAIN]
    words = [str(q.dtype).removeprefix("torch."), *words, *(["weights"] if v is None else [])]
    return spelled(batch, heads, key_heads, lengths[0], lengths[1], q.shape[-1]), ", ".join(dict.fromkeys(words))


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, float) and value == 0)


def _padding(k: Tensor, options: Options) -> tuple[float, int]:
    """The keys that no query may see, and all keys."""
    if options.query_starts is not None:
        return 0, len(k) if options.key_lengths is None else int(options.key_lengths.sum())
    keys = math.prod(k.shape[:-3]) * k.shape[-2]
    shares = [0.0]
    for x, least in ((options.mask, 0), (options.bias, _HIDING)):
        if x is not None and x.numel():
            x = x.detach()
            shares.append(float(((x.amax(-2) if x.dim() > 1 else x) <= least).float().mean()))
    if options.key_lengths is not None and keys:
        shares.append(1 - float(options.key_lengths.float().mean()) / k.shape[-2])
    return max(shares) * keys, keys


class Tally:
    """A `hooks.Profile`."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[str, str], Shape] = {}
        self._samples: dict[tuple[str, str], Sample | None] = {}
        self._fallbacks: Counter[str] = Counter()
        self._bytes = self._keys = self._skipped_keys = 0
        self._hidden_keys = self._fallback_seconds = self._own_seconds = 0.0

    def note_fallback(self, reason: str, seconds: float = 0.0) -> None:
        self._fallbacks[reason] += 1
        self._fallback_seconds += seconds

    def note_session_call(self, call: Any) -> None:
        skipped = call.batch * call.keys - call.tokens
        kind = "ONNX Runtime, unpadded" if skipped else "ONNX Runtime"
        labels = spelled(call.batch, call.heads, call.key_heads, call.queries, call.keys, call.size), kind
        shape = self._shapes.setdefault(labels, Shape(*labels))
        shape.calls, shape.seconds = shape.calls + 1, shape.seconds + call.seconds
        self._keys += call.tokens + skipped
        self._hidden_keys += call.padding + skipped
        self._skipped_keys += skipped

    def timed(self, call: Any, q: Tensor, k: Tensor, v: Tensor | None, options: Options) -> Any:
        def run(method: Callable[..., None], is_backward: bool, *args: Any) -> None:
            start = time.perf_counter()
            method(*args)
            end = time.perf_counter()
            self._count(q, k, v, options, is_backward).seconds += end - start
            self._own_seconds += time.perf_counter() - end

        forward, backward = partial(run, call.forward, False), partial(run, call.backward, True)
        return SimpleNamespace(output_shape=call.output_shape, forward=forward, backward=backward)

    def _count(self, q: Tensor, k: Tensor, v: Tensor | None, options: Options, is_backward: bool) -> Shape:
        labels = _labels(q, k, v, options)
        if labels not in self._shapes:
            from .replay import sample_of

            self._shapes[labels] = Shape(*labels)
            size = sum(x.untyped_storage().nbytes() for x in arrays_of(options).values())
            if self._bytes + size <= _MOST_BYTES:
                self._samples[labels], self._bytes = sample_of(q, k, v, options), self._bytes + size
        shape = self._shapes[labels]
        if is_backward:
            shape.backward_calls += 1
        else:
            shape.calls += 1
            hidden, keys = _padding(k, options)
            self._hidden_keys, self._keys = self._hidden_keys + hidden, self._keys + keys
        return shape

    def fill(self, found: Profile, seconds: float, compares: bool) -> None:
        found.seconds = seconds - self._own_seconds
        found.shapes = sorted(self._shapes.values(), key=lambda shape: -shape.seconds)
        found.attention_seconds = sum(shape.seconds for shape in found.shapes) + self._fallback_seconds
        found.fallbacks = dict(self._fallbacks.most_common())
        found.padding_share = self._hidden_keys / max(self._keys, 1)
        found.skipped_share = self._skipped_keys / max(self._keys, 1)
        for shape in found.shapes[:MOST_SHAPES] if compares else ():
            if sample := self._samples.get((shape.shape, shape.kind)):
                from .replay import speedup

                shape.speedup = speedup(sample, shape.backward_calls > 0)
