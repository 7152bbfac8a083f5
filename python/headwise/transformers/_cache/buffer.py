"""A tensor of tokens that grows without being copied for each."""

from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._engine.blocks import shape_of_bytes
from ...torch import _compat
from ...torch._quantized import quantize
from .._compat import USE_COUNT, count_views


class TokenBuffer:
    """Memory for `[batch, heads, tokens, size]`, with space to spare. With a kind, it holds quantized bytes.

    Its owner keeps a view, which it may slice or replace. No view that anyone holds ever changes, as with `torch.cat`.
    """

    def __init__(self, kind: str | None) -> None:
        self._kind = kind
        self._hold(None, 0)

    def _hold(self, memory: Any, end: int) -> None:
        self._memory = memory
        #: Where the furthest view that was given out ends.
        self._end = end
        #: The view that `appended` last gave, its first token, and what it was given.
        self._last: tuple[Any, int, Any] = None, 0, None

    def appended(self, held: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([held, new], -2)`, with `new` quantized."""
        # Autograd refuses a saved view whose memory has been written to, even past its end.
        may_write = not torch.is_grad_enabled() and type(new) is Tensor and not _compat.is_traced()
        given = (new.shape, new.dtype, new.device, torch.is_inference_mode_enabled()) if may_write else None
        count, first = new.shape[-2], self._last[1]
        # Each layer finds the processor's caches cold, so the checks would take longer than the copy.
        is_like_last = held is self._last[0] and given == self._last[2]
        if not (is_like_last and self._end + count <= self._memory.shape[-2]):
            if not (may_write and held.numel() > 0 and self._continues(held, new)):
                self._hold(None, 0)
                return torch.cat([held, new if self._kind is None else quantize(new, self._kind)], -2)
            first = self._make_space(held, count)
        target = self._memory.narrow(-2, self._end, count)
        if self._kind is not None and new.is_cpu:
            _core.quantize(new, target, self._kind)
        else:
            target.copy_(new if self._kind is None else quantize(new, self._kind))
        view: Tensor = self._memory.narrow(-2, first, self._end + count - first)
        self._end, self._last = self._end + count, (view, first, given)  # Together, in case of an interrupt.
        return view

    def trimmed(self, held: Tensor) -> Tensor:
        """`held`, in less memory if it pins much more than it needs."""
        if torch.is_grad_enabled() or not _compat.is_plain_eager([held]) or held.numel() == 0:
            return held
        needed = held.nbytes // held.shape[-2] * _capacity(held.shape[-2])
        return self._move(held, 0) if held.untyped_storage().nbytes() > 2 * needed else held

    def reordered(self, held: Tensor, entries: Tensor) -> Tensor:
        """`held.index_select(0, entries)`, with the space to spare."""
        first = None if torch.is_grad_enabled() or _compat.is_traced() else self._place_of(held)
        if first is None:
            return held.index_select(0, entries)
        self._hold(self._memory.index_select(0, entries), first + held.shape[-2])
        view: Tensor = self._memory.narrow(-2, first, held.shape[-2])
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh from its owner's view."""
        return TokenBuffer, (self._kind,)

    def _continues(self, held: Tensor, new: Tensor) -> bool:
        shape = new.shape if self._kind is None else shape_of_bytes(new.shape, self._kind)
        own = (Tensor, shape[:-2], shape[-1], new.dtype if self._kind is None else torch.uint8, new.device)
        return (type(held), held.shape[:-2], held.shape[-1], held.dtype, held.device) == own

    def _place_of(self, held: Tensor) -> int | None:
        """Its first token in the memory, if it is a run of that."""
        memory = self._memory
        if memory is None or memory.numel() == 0 or (held.stride(), held.dtype) != (memory.stride(), memory.dtype):
            return None
        if (held.shape[:-2], held.shape[-1], held.device) != (memory.shape[:-2], memory.shape[-1], memory.device):
            return None
        first, rest = divmod(held.data_ptr() - memory.data_ptr(), memory.shape[-1] * memory.element_size())
        return first if rest == 0 and 0 <= first <= memory.shape[-2] - held.shape[-2] else None

    def _make_space(self, held: Tensor, count: int) -> int:
        """Leaves `held` at the end, with `count` tokens free after it, and returns its first token."""
        self._last = None, 0, None
        first, memory = self._place_of(held), self._memory
        if first is not None and (torch.is_inference_mode_enabled() or not memory.is_inference()):
            end = first + held.shape[-2]
            # After a crop, only if nothing else can see what was cut off, so that the memory and `held` remain.
            is_free = end == self._end or (USE_COUNT.holds() and count_views(memory) <= 2)
            if is_free and end + count <= memory.shape[-2]:
                self._end = end
                return first
        self._move(held, count)
        return 0

    def _move(self, held: Tensor, more: int) -> Tensor:
        length = held.shape[-2]
        self._hold(held.new_empty((*held.shape[:-2], _capacity(length + more), held.shape[-1])), length)
        # Whoever saves a view saves all of its memory, which may have held another request's keys.
        self._memory[..., length:, :].zero_()
        view: Tensor = self._memory.narrow(-2, 0, length).copy_(held)
        return view


def _capacity(tokens: int) -> int:
    """A token is copied about eight times in all, however many follow it."""
    return tokens + tokens // 8 + 64


#: Its name in the pickles of 0.2.0.
Room = TokenBuffer
