"""The `forward` methods of an unpadded model. Pickles hold these classes' names, so they must stay where they are.

Each layer packs its input and pads its output again. So whatever lies between the layers, users' hooks and activation
checkpointing included, sees the usual batch.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import Cache

from ._attention import recorded_outputs
from ._lazy import LazyTensor
from ._masks import options_of
from ._padding import Packing, packed_mask

#: Beside the hidden states, a layer's arguments that have an entry for each token, and the axis of the tokens.
_FOR_EACH_TOKEN = {"position_ids": 1, "position_embeddings": 1, "per_layer_input": 1, "cache_position": 0}
_IGNORED_LABEL = -100

#: The token from which a model's head sums up a text. CLIP's is the first end token, or that of the highest number.
Pooling = Literal["first", "last", "end", "highest"] | None


@dataclass
class Run:
    """One call of a model."""

    #: Why its layers must run on the padding too.
    obstacle: str | None = None
    #: The position in each row that its head reads, as `[batch or 1, 1]`.
    pooled: Tensor | None = None
    #: Set by the first layer that packs.
    packing: Packing | None = None
    #: The last tensor that was given zeros at its padding.
    zeroed: list[Tensor] = field(default_factory=list)


current_run: ContextVar[Run | None] = ContextVar("headwise.unpad", default=None)


class PaddedRunWarning(UserWarning):
    """A call of an unpadded model runs as it would without `unpad`. Its argument is the reason."""

    def __str__(self) -> str:
        return f"Headwise runs this call on its padding too, since {self.args[0]}"


def _warn(reason: str) -> None:
    warnings.warn(PaddedRunWarning(reason), stacklevel=1)


# A compiler calls it once, while it traces.
_warn._dynamo_marked_constant = True  # type: ignore[attr-defined]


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


def _padding_in_loss(model: nn.Module, named: Mapping[str, Any]) -> str | None:
    mask, labels = named.get("attention_mask"), named.get("labels")
    if named.get("start_positions") is not None:
        return "the loss of an answer's span counts the padding"
    if not isinstance(mask, Tensor) or not isinstance(labels, Tensor) or labels.shape != mask.shape:
        return None
    if labels.is_floating_point() or type(model).__name__.endswith("ForSequenceClassification"):
        return None
    counts, is_padding = labels != _IGNORED_LABEL, mask.to(labels.device) == 0
    if model.can_generate():  # type: ignore[operator]
        counts, is_padding = counts[:, 1:], is_padding[:, :-1]
    if (counts & is_padding).any():
        return f"a label is predicted from a padding token; set those labels to {_IGNORED_LABEL}"
    return None


def end_token(config: Any) -> int:
    """−1 if it has none, or several."""
    token = getattr(config, "eos_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else -1


def pooled_positions(model: Any, pooling: Pooling, tokens: Tensor | None) -> Tensor | None:
    """transformers finds the last token by its number, and not by the mask."""
    if pooling is None:
        return None
    config = model.config.get_text_config()
    filler = getattr(config, "pad_token_id", None)
    if pooling == "first" or tokens is None or (pooling == "last" and filler is None):
        return torch.tensor([[0 if pooling == "first" else -1]])
    tokens = tokens.reshape(-1, tokens.shape[-1])
    if pooling != "last":
        return torch.argmax(tokens if pooling == "highest" else (tokens == end_token(config)).int(), 1, keepdim=True)
    return torch.argmax(torch.arange(tokens.shape[1], device=tokens.device) * (tokens != filler), 1, keepdim=True)


class ModelForward(Forward):
    """Lets the layers pack, and puts zeros at the padding of the outputs."""

    pooling: Pooling = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _warn("it is being compiled or exported")
            return self.original(*args, **kwargs)
        run = outer = current_run.get()
        if run is None:
            named = self.named(args, kwargs)
            pooled = pooled_positions(self.module, self.pooling, named.get("input_ids"))
            run = Run(_padding_in_loss(self.module, named), pooled)
        token = current_run.set(run)
        try:
            output = self.original(*args, **kwargs)
        finally:
            current_run.reset(token)
        if run.packing is None:
            return output
        if outer is None and run.packing.kept is not run.packing.real:
            return _zeroed(output, run.packing.real, [])
        return _zeroed(output, run.packing.kept, run.zeroed)


def _zeroed(output: Any, kept: Tensor, done: list[Tensor]) -> Any:
    copies: dict[int, Tensor] = {}

    def zeroed(x: Any, name: str = "") -> Any:
        if type(x) is tuple:
            # A copy of a hidden state would not lie on the path to the loss, and would get no gradient.
            return tuple(copies.get(id(y), y) if getattr(y, "requires_grad", True) else zeroed(y) for y in x)
        axes = 2 if name in ("start_logits", "end_logits") else 3
        if not isinstance(x, Tensor) or x.dim() != axes or x.shape[:2] != kept.shape:
            return x
        if id(x) not in copies and not any(x is y for y in done):
            copies[id(x)] = x.where((kept if axes == 2 else kept[..., None]).to(x.device), 0)
        return copies.get(id(x), x)

    if isinstance(output, dict):
        for name, value in list(output.items()):
            output[name] = zeroed(value, name)
        return output
    return tuple(map(zeroed, output)) if isinstance(output, tuple) else zeroed(output)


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
        named = self.named(args, kwargs)
        mask = self._packed_mask(named)
        if mask is None:
            return self.original(*args, **kwargs)
        packing: Packing = mask.compact.packing
        names = _parameters(type(self.module).forward)
        for name, axis in {names[0]: 1, **_FOR_EACH_TOKEN}.items():
            if name in named:
                named[name] = _packed_argument(packing, named[name], axis)
        named["attention_mask"] = mask
        output = self.original(*(named[name] for name in names[: len(args)]), **{x: named[x] for x in kwargs})

        def padded(x: Any) -> Any:
            is_packed = isinstance(x, Tensor) and x.dim() == 3 and x.shape[:2] == (1, len(packing.index))
            return _padded_in_run(packing, x) if is_packed else x

        return type(output)(map(padded, output)) if type(output) in (tuple, list) else padded(output)

    def _packed_mask(self, named: Mapping[str, Any]) -> LazyTensor | None:
        """The mask keeps the answer, since checkpointing runs a layer again after the model's call has ended."""
        mask = named.get("attention_mask")
        if not isinstance(mask, Tensor):
            return None
        answers: dict[int, LazyTensor | None] = vars(mask).get("_headwise_packed", {})
        if (run := current_run.get()) is not None:
            known = next((x for x in answers.values() if x is not None), None)
            answers[id(self)] = self._plan(run, mask, named, known)
            if answers[id(self)] is not None:
                vars(mask)["_headwise_packed"] = answers
        return answers.get(id(self))

    def _plan(self, run: Run, mask: Tensor, named: Mapping[str, Any], known: LazyTensor | None) -> LazyTensor | None:
        pattern = options_of(mask)
        if pattern is not None and pattern.mask is None and pattern.bias is None:
            return None
        if pattern is not None and (pattern.offset or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1):
            return None  # A later step of generation, whose tokens are real.
        if pattern is None or pattern.mask is None or pattern.mask.shape[-2] != 1 or pattern.segments is not None:
            _warn("its mask is not plain padding with a causal or sliding pattern")
            return None
        real = pattern.mask[:, 0, 0]
        is_traced = torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None
        if is_traced or type(real) is not Tensor or real.is_meta:
            _warn("it is being traced")
        elif reason := run.obstacle or _layer_obstacle(self.module, named, real.shape):
            _warn(reason)
        elif known is not None:
            return known
        elif real.any():
            run.packing = Packing(real, run.pooled)
            return packed_mask(run.packing, mask, pattern)
        return None


def _padded_in_run(packing: Packing, x: Tensor) -> Tensor:
    padded = packing.padded(x)
    if (run := current_run.get()) is not None:
        run.zeroed = [padded]
    return padded


class HeadForward(Forward):
    """Runs the projection onto the vocabulary, which may cost more than all the layers, on the real tokens alone."""

    def __call__(self, x: Tensor) -> Any:
        run = None if torch.compiler.is_compiling() else current_run.get()
        if run is None or run.packing is None or x.shape[:-1] != run.packing.real.shape:
            return self.original(x)
        return _padded_in_run(run.packing, self.original(run.packing.packed(x)))
