"""What one call of an unpadded model knows. No other call, model or thread sees it."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ._lazy import LazyTensor
from ._padding import Packing
from ._unpad_heads import LabelShifts, Pooling, padding_in_loss, pooled_positions


class PaddedRunWarning(UserWarning):
    """A call of an unpadded model runs as it would without `unpad`. Its argument is the reason."""

    def __str__(self) -> str:
        return f"Headwise runs this call on its padding too, since {self.args[0]}"


def warn(reason: str) -> None:
    warnings.warn(PaddedRunWarning(reason), stacklevel=1)


# A compiler calls it once, while it traces.
warn._dynamo_marked_constant = True  # type: ignore[attr-defined]


@dataclass(eq=False)
class Run:
    """One call of a model. A model with a head makes one for itself, and one for each call of its encoder."""

    model: nn.Module
    #: By name.
    arguments: Mapping[str, Any]
    pooling: Pooling = None
    label_shifts: LabelShifts = None
    #: The call that made this one, if its model holds this one's.
    outer: "Run | None" = None
    may_pack: bool = True
    #: The positions, of 0 and −1, that a module around the model reads of its outputs.
    ends: tuple[int, ...] = ()
    #: Is told why a layer runs on the padding too.
    decline: Callable[[str], None] = warn

    #: By the id of a mask that a layer was given: the mask, which keeps that id its own, and its packed form.
    packed_masks: dict[int, tuple[Tensor, LazyTensor]] = field(default_factory=dict)
    #: The latest, here or in a call that this one made.
    packing: Packing | None = None
    #: By `[batch, length]`: the padding mask of all the layers that got this shape, or None if they had no common one.
    paddings: dict[torch.Size, Tensor | None] = field(default_factory=dict)
    #: The last tensor that was given zeros at its padding.
    zeroed: list[Tensor] = field(default_factory=list)
    #: What a layer raised on packed tokens.
    failure: Exception | None = None
    #: A task that was started during the call still finds it in its context afterwards.
    is_over: bool = False

    def outwards(self) -> Iterator["Run"]:
        run: Run | None = self
        while run is not None:
            yield run
            run = run.outer

    @property
    def root(self) -> "Run":
        return self if self.outer is None else self.outer.root

    def holds(self, module: nn.Module) -> bool:
        return not self.is_over and module is not self.model and any(x is module for x in self.model.modules())

    def note_padding(self, shape: torch.Size, padding: Tensor | None) -> None:
        for run in self.outwards():
            known = run.paddings.setdefault(shape, padding)
            if known is not padding and (known is None or padding is None or not torch.equal(known, padding)):
                run.paddings[shape] = None

    def note_zeroed(self, x: Tensor) -> None:
        for run in self.outwards():
            run.zeroed = [x]

    def pack(self, real: Tensor) -> Packing:
        read = self._read_positions(real)
        if ends := self.root.ends:
            columns = torch.tensor([ends])
            read = columns if read is None else torch.cat([read, columns.to(read.device).expand(len(read), -1)], 1)
        packing = Packing(real, read)
        for run in self.outwards():
            run.packing = packing
        return packing

    def sole_packing(self) -> Packing | None:
        """None if texts of one shape were padded differently, as in a dual encoder: an output may be of either."""
        return None if self.packing is None or self.paddings[self.packing.real.shape] is None else self.packing

    def _read_positions(self, real: Tensor) -> Tensor | None:
        """The positions in each row that a head reads, whether they are padding or not."""
        # `generate` asks for the last one alone.
        if any(type(count := run.arguments.get("logits_to_keep")) is int and count == 1 for run in self.outwards()):
            return torch.tensor([[-1]])
        given = (run.arguments.get("input_ids") for run in self.outwards())
        tokens = next((x for x in given if isinstance(x, Tensor) and x.shape[:-1].numel() == len(real)), None)
        return pooled_positions(self.root.model, self.root.pooling, tokens)

    def unsupported_reason(self, real: Tensor) -> str | None:
        """Why no layer may leave out the tokens outside `real`."""
        for run in self.outwards():
            if reason := padding_in_loss(run.model, run.arguments, run.label_shifts, real):
                return reason
        return "PEFT adapts each row of the batch by itself" if self._is_adapted_by_row else None

    @functools.cached_property
    def _is_adapted_by_row(self) -> bool:
        """PEFT's `adapter_names`, `alora_offsets` and `task_ids` reach the projections by hooks that last one call."""
        return any(
            str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.")
            for module in self.model.modules()
            if module._forward_pre_hooks_with_kwargs and module is not self.model
            for hook in list(module._forward_pre_hooks.values())
        )


current_run: ContextVar[Run | None] = ContextVar("headwise.unpad", default=None)


def running() -> Run | None:
    run = current_run.get()
    return None if run is None or run.is_over else run
