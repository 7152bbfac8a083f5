"""The `forward` methods of an unpadded model. Pickles hold these classes' names, so they must stay where they are.

Each layer packs its input and pads its output again. So whatever lies between the layers, users' hooks and activation
checkpointing included, sees the usual batch.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .._engine.options import Options
from ._attention import recorded_outputs
from ._lazy import LazyTensor
from ._masks import options_of
from ._padding import Packing, packed_mask, with_positions
from ._unpad_heads import (
    LabelShifts,
    Pooling,
    takes_another_text,
    with_zeros_at_padding,
    without_answers_in_padding,
)
from ._unpad_run import Run, current_run, running, warn

#: Beside the hidden states, a layer's arguments that have an entry for each token, and the axis of the tokens.
_FOR_EACH_TOKEN = {"position_ids": 1, "position_embeddings": 1, "per_layer_input": 1, "cache_position": 0}
#: Where transformers' layers and PyTorch's `checkpoint_wrapper` keep the function that checkpoints.
_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
#: What a wrong shape raises. Their subclasses, such as running out of memory, mean something else.
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError)


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


class Forward:
    """It stands in the module's own `__dict__`, so that the class, and with it saving, is as before."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`Trainer` and `generate` read its signature."""
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """A compiler cannot trace `__wrapped__`."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(_parameters(type(self.module).forward), args, strict=False)) | kwargs


def installed_forward(module: nn.Module) -> Forward | None:
    """Another library, such as accelerate, may have wrapped it since."""
    forward: Any = vars(module).get("forward")
    found = inspect.unwrap(forward, stop=lambda x: isinstance(x, Forward))
    return found if isinstance(found, Forward) else None


class ModelForward(Forward):
    """Lets the layers pack, and puts zeros at the padding of the outputs."""

    pooling: Pooling = None
    label_shifts: LabelShifts = None
    ends: tuple[int, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            warn("it is being compiled or exported")
            return self.original(*args, **kwargs)
        run = self.new_run(args, kwargs)
        if (outer := running()) is not None and outer.holds(self.module):
            run.outer, run.may_pack, run.decline = outer, outer.may_pack, outer.decline
            return self.call(run, args, kwargs)
        if torch.is_grad_enabled():
            _keep_masks_from_checkpoints(self.module)
        try:
            return self.call(run, args, kwargs)
        except _SHAPE_ERRORS as error:
            if error is not run.failure:
                raise
            reason = f"a layer or a hook on its parts needs the batch's rows ({type(error).__name__}: {error})"
            run.failure = None  # Its traceback holds the first attempt's tensors.
        # If the padded batch fails too, the error is the user's own, and needs no warning.
        output = self.call(self.new_run(args, kwargs, may_pack=False), args, kwargs)
        warn(reason)
        return output

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_pack: bool = True) -> Run:
        named = self.named(args, kwargs)
        return Run(self.module, named, self.pooling, self.label_shifts, may_pack=may_pack, ends=self.ends)

    def call(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = current_run.set(run)
        try:
            output = self.original(*args, **kwargs)
        finally:
            run.is_over = True
            current_run.reset(token)
        if (packing := run.sole_packing()) is None:
            return output
        output = without_answers_in_padding(self.module, output, packing.real)
        if takes_another_text(self.module, run.arguments, packing.real.shape):
            return output
        if run.outer is None and packing.kept is not packing.real:
            shown = with_positions(packing.real, torch.tensor([run.ends], dtype=torch.int64))
            return with_zeros_at_padding(output, shown, [])
        return with_zeros_at_padding(output, packing.kept, run.zeroed)


@dataclass
class _Unsaved:
    """Checkpointing passes on as it is whatever is no tensor."""

    mask: LazyTensor


@dataclass(eq=False)
class CheckpointAroundMask:
    """Checkpointing saves a layer's tensors. A hook that offloads those would give back a plain copy of the mask."""

    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not any(isinstance(x, LazyTensor) for x in args):
            return self.checkpoint(function, *args, **kwargs)

        def with_mask(*given: Any, **named: Any) -> Any:
            return function(*(x.mask if isinstance(x, _Unsaved) else x for x in given), **named)

        return self.checkpoint(with_mask, *(_Unsaved(x) if isinstance(x, LazyTensor) else x for x in args), **kwargs)


def _keep_masks_from_checkpoints(model: nn.Module) -> None:
    """Checkpointing may be turned on at any time after `unpad`."""
    for members in map(vars, model.modules()):
        for name in _CHECKPOINT_FUNCTIONS:
            if callable(members.get(name)) and not isinstance(members[name], CheckpointAroundMask):
                members[name] = CheckpointAroundMask(members[name])


def _layer_obstacle(layer: nn.Module, named: Mapping[str, Any], shape: torch.Size) -> str | None:
    if others := sorted(x for x in recorded_outputs() if "hidden_states" not in x and not x.endswith("attentions")):
        return f"it returns {others[0]}"
    if named.get("cu_seq_lens_q") is not None:
        return "it has cu_seq_lens_q"
    first, *own = _parameters(type(layer).forward)
    for name, value in named.items():
        parts = [x for x in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(x, Tensor)]
        if isinstance(value, Cache):
            return "it fills a cache; pass use_cache=False if you do not need one"
        if name == first or _FOR_EACH_TOKEN.get(name) == 1:
            fits = all(x.dim() >= 2 and x.shape[1] == shape[1] and len(x) in (1, shape[0]) for x in parts)
        elif name in _FOR_EACH_TOKEN:
            fits = all(x.shape == shape[1:] for x in parts)
        else:
            fits = not parts or name == "attention_mask" or name not in own
        if not fits:
            return f"{type(layer).__name__} takes {name} in a form that cannot be packed"
    return None


def _packed_argument(packing: Packing, value: Any, axis: int) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)(_packed_argument(packing, x, axis) for x in value)
    if not isinstance(value, Tensor):
        return value
    return packing.packed(value) if axis else packing.packed(value[None])[0]


class LayerForward(Forward):
    """Runs a layer on the real tokens alone."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        named, run = self.named(args, kwargs), running()
        mask = self._packed_mask(run, named)
        if mask is None:
            return self.original(*args, **kwargs)
        packing: Packing = mask.compact.packing
        names = _parameters(type(self.module).forward)
        for name, axis in {names[0]: 1, **_FOR_EACH_TOKEN}.items():
            if name in named:
                named[name] = _packed_argument(packing, named[name], axis)
        named["attention_mask"] = mask
        try:
            output = self.original(*(named[name] for name in names[: len(args)]), **{x: named[x] for x in kwargs})
            states = output[0] if type(output) in (tuple, list) else output
            if isinstance(states, Tensor) and states.shape[:2] != (1, len(packing.index)):
                raise ValueError(f"{type(self.module).__name__} gave the shape {list(states.shape)} for packed tokens")
        except _SHAPE_ERRORS as error:
            if run is not None and type(error) in _SHAPE_ERRORS:
                run.root.failure = error
            raise

        def padded(x: Any) -> Any:
            is_packed = isinstance(x, Tensor) and x.dim() == 3 and x.shape[:2] == (1, len(packing.index))
            return _padded_in_run(run, packing, x) if is_packed else x

        return type(output)(map(padded, output)) if type(output) in (tuple, list) else padded(output)

    def _packed_mask(self, run: Run | None, named: Mapping[str, Any]) -> LazyTensor | None:
        """The mask keeps the answer, since checkpointing runs a layer again after the model's call has ended."""
        mask = named.get("attention_mask")
        answers: dict[int, LazyTensor | None] = getattr(mask, "_headwise_packed", {})
        if run is not None:
            answers[id(self)] = self._plan(run, named)
            if answers[id(self)] is not None:
                vars(mask)["_headwise_packed"] = answers
        return answers.get(id(self))

    def _plan(self, run: Run, named: Mapping[str, Any]) -> LazyTensor | None:
        mask, states = named.get("attention_mask"), named.get(_parameters(type(self.module).forward)[0])
        pattern = _padded_pattern(run, mask) if run.may_pack and isinstance(mask, Tensor) else None
        if mask is None or pattern is None:
            if isinstance(states, Tensor) and torch._C._get_tracing_state() is None:
                run.note_padding(states.shape[:2], None)
            return None
        real = pattern.mask[:, 0, 0]
        run.note_padding(real.shape, pattern.mask)
        known = run.packed_masks.get(id(mask))
        if reason := (not known and run.unsupported_reason(real)) or _layer_obstacle(self.module, named, real.shape):
            run.decline(reason)
            return None
        if known is None and real.any():
            # The backward pass reads `real`, which may be a view of a mask that the caller fills again.
            known = run.packed_masks[id(mask)] = mask, packed_mask(run.pack(real.clone()), mask, pattern)
        return None if known is None else known[1]


def _padded_pattern(run: Run, mask: Tensor) -> Options | None:
    """The mask as options, if it has padding that packing can leave out."""
    pattern = options_of(mask)
    if pattern is not None and pattern.mask is None and pattern.bias is None:
        return None
    if pattern is not None and (pattern.offset or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1):
        return None  # A later step of generation, whose tokens are real.
    if pattern is None or pattern.mask is None or pattern.mask.shape[-2] != 1 or pattern.segments is not None:
        run.decline("its mask is not plain padding with a causal or sliding pattern")
        return None
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None
    if is_traced or type(pattern.mask) is not Tensor or pattern.mask.is_meta:
        run.decline("it is being traced")
        return None
    return pattern


def _padded_in_run(run: Run | None, packing: Packing, x: Tensor) -> Tensor:
    padded = packing.padded(x)
    if run is not None:
        run.note_zeroed(padded)
    return padded


class HeadForward(Forward):
    """Runs the projection onto the vocabulary, which may cost more than all the layers, on the real tokens alone."""

    def __call__(self, input: Tensor) -> Any:  # noqa: A002  # As `nn.Linear` names it.
        run = None if torch.compiler.is_compiling() else running()
        packing = None if run is None else run.sole_packing()
        if run is None or packing is None or input.shape[:-1] != packing.real.shape:
            return self.original(input)
        if not run.holds(self.module) or takes_another_text(run.model, run.arguments, packing.real.shape):
            return self.original(input)
        return _padded_in_run(run, packing, self.original(packing.packed(input)))
