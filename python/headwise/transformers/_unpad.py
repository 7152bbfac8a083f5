"""Settles whether a model's layers can run on packed texts, and makes them."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeGuard, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from . import _loading
from ._unpad_holders import ends_read, is_users
from ._unpad_trial import Findings, UnsupportedError, takes, try_out, twin_of
from ._unpadded import Forward, HeadForward, LayerForward, ModelForward, installed_forward

Model = TypeVar("Model", bound=nn.Module)

#: By the module of PyTorch that defines them, the layers that read other tokens than their own.
_MIXERS = {
    "torch.nn.modules.conv": "a convolution",
    "torch.nn.modules.pooling": "pooling",
    "torch.nn.modules.rnn": "recurrent",
    "torch.nn.modules.batchnorm": "a norm over all tokens",
    "torch.nn.modules.instancenorm": "a norm over all tokens",
}


def unpad(model: Model) -> Model:
    """Switch `model` to Headwise and run its layers on the real tokens alone. It works in place, and returns `model`.

    Calls take the usual padded batch and give the usual outputs, with zeros at the padding. The scores of an answer's
    span are −10,000 there. `model` is a transformers model, or a module that holds some, such as a
    `SentenceTransformer`. If such a module's code reads the batch's first or last position, that position keeps the
    stock model's value even where it is padding.

    Raises:
        ValueError: If tokens mix outside Headwise's attention. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    modules = list(dict.fromkeys(_down_to_models(model)))
    parts = [x for x in modules if _can_be_tried(x)]
    if not parts:
        raise ValueError(f"{type(model).__name__} holds no transformers model to unpad")
    for part in parts:
        if reason := _obstacle(part):
            raise _refusal(part, reason + _advice(model, part))
    ends = ends_read(x for x in modules if x not in parts)
    for part, findings in [(part, _tried(part)) for part in parts]:
        _install(part, findings)
        if isinstance(forward := installed_forward(part), ModelForward):
            forward.ends = tuple(ends.union(forward.ends))
    return model


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(f"cannot unpad {type(model).__name__}: {reason}")


def _advice(model: nn.Module, refused: PreTrainedModel) -> str:
    """Names the text tower of a model such as CLIP, if that can be unpadded."""
    tower = getattr(refused, "text_model", None)
    if not isinstance(tower, PreTrainedModel) or _obstacle(tower):
        return ""
    try:
        _tried(tower)
    except ValueError:
        return ""
    name = next(name for name, x in model.named_modules(prefix="model") if x is tower)
    return f"; unpad its text tower, {name}, instead"


def _can_be_tried(module: nn.Module) -> TypeGuard[PreTrainedModel]:
    """A user's subclass with arguments of its own counts as a plain module around the models that it holds."""
    if not isinstance(module, PreTrainedModel):
        return False
    if not is_users(type(module).forward) or takes(module, "input_ids", "attention_mask"):
        return True
    return not any(isinstance(x, PreTrainedModel) and x is not module for x in module.modules())


def _down_to_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost transformers models, and every module outside them."""
    yield module
    if not _can_be_tried(module):
        for child in module.children():
            yield from _down_to_models(child)


def _layers(module: nn.Module) -> list[nn.Module]:
    """The blocks of attention and a feed-forward network: those that transformers marks, or else the innermost."""
    found = []
    for name, child in module.named_children():
        if any(_loading.is_caller(type(x)) for x in child.modules()):
            inner = [] if isinstance(child, GradientCheckpointingLayer) else _layers(child)
            # PyTorch's wrappers for checkpointing and offloading stand between a list and its layers.
            is_listed = isinstance(module, nn.ModuleList) or name == "_checkpoint_wrapped_module"
            found += inner or ([child] if is_listed else [])
    return found


def _counts_positions(kind: type) -> bool:
    """The trial's texts are too short to show all that a model may do with positions."""
    return _loading.is_caller(kind) and "arange" in _loading.vocabulary(kind)


def _obstacle(model: PreTrainedModel) -> str | None:
    for name, module in model.named_modules():
        kind = type(module)
        if mixer := next((_MIXERS[x.__module__] for x in kind.__mro__ if x.__module__ in _MIXERS), None):
            return f"{name} is {mixer}, which mixes tokens outside attention"
        if _loading.has_own_attention(kind):
            return f"{kind.__name__} is attention of its own, which Headwise does not run"
    if reason := _loading.obstacle(model):
        return f"it {reason}, so its tokens mix outside Headwise's attention"
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return "its decoder attends to another sequence; unpad model.get_encoder() instead"
    if model.main_input_name != "input_ids":
        return f"it takes {model.main_input_name}, not tokens"
    if not (layers := _layers(model)):
        return "it has no list of layers"
    for module in (x for layer in layers for x in layer.modules()):
        kind = type(module)
        if getattr(module, "chunk_size_feed_forward", 0):
            return "chunk_size_feed_forward splits the tokens by the padded length"
        if _counts_positions(kind):
            return f"{kind.__name__} counts positions itself, which packing would shift"
    return None


def _install(model: PreTrainedModel, findings: Findings) -> None:
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    head = model.get_output_embeddings()
    kinds: list[tuple[type[Forward], list[Any]]] = [
        (ModelForward, models),
        (LayerForward, _layers(model)),
        (HeadForward, [head] if type(head) is nn.Linear else []),
    ]
    for kind, modules in kinds:
        for module in modules:
            if (forward := installed_forward(module)) is None:
                forward = module.forward = kind(module)
            if isinstance(forward, ModelForward):
                forward.pooling = findings.pooling
                forward.label_shifts = findings.label_shifts if module is model else None
    for part in models:
        part.config._attn_implementation = _loading.NAME


def _tried(model: PreTrainedModel) -> Findings:
    twin = twin_of(model)
    _install(twin, Findings())
    try:
        return try_out(twin)
    except UnsupportedError as error:
        raise _refusal(model, str(error)) from error.__cause__
