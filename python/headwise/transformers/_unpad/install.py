"""Settles whether a model's real tokens depend on its padding, and gives it the `forward` methods that skip that."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeGuard, TypeVar

from torch import nn
from transformers import PreTrainedModel

from .. import _compat, _loading
from .._model_code import is_caller, vocabulary
from .arguments import UnsupportedError
from .forward import HeadForward, LayerForward, ModelForward, installed_forward, is_innermost, takes_tokens
from .holders import ends_read, is_users
from .packing import layers_of
from .run import Findings
from .split import MaskIsNotPlainError
from .trial import PaddingIsReadError, holder_reads_padding, takes, try_out, twin_of

Model = TypeVar("Model", bound=nn.Module)

_NORM = "a norm over all tokens"
#: By the module of PyTorch that defines them, the layers that read other tokens than their own.
_MIXERS = {
    "torch.nn.modules.conv": "a convolution",
    "torch.nn.modules.pooling": "pooling",
    "torch.nn.modules.rnn": "recurrent",
    "torch.nn.modules.batchnorm": _NORM,
    "torch.nn.modules.instancenorm": _NORM,
}
#: By a setting in its config, how a model depends on the padded length in ways that a short trial cannot show.
_DEPENDS_ON_LENGTH = {
    "chunk_size_feed_forward": "chunk_size_feed_forward splits the tokens by the padded length; set it to 0",
    "num_hashes": "its attention sorts the padded batch into buckets",
    "num_landmarks": "its attention averages segments of the padded length",
    "num_block_per_row": "its attention picks blocks of the padded length",
    "moe_eval_capacity_token_fraction": "its experts' capacity is a share of the padded batch",
}


def unpad(model: Model) -> Model:
    """Make `model` skip the padding of its batches. It works in place, and returns `model`.

    Calls take the usual padded batch and give the usual outputs, with zeros at the padding. The scores of an answer's
    span are −10,000 there. `model` is a transformers model, or a module that holds some, such as a
    `SentenceTransformer`. If such a module's code reads the batch's first or last position, that position keeps the
    stock model's value even where it is padding. Attention that Headwise can serve is switched to it.

    Raises:
        ValueError: If the real tokens depend on the padding. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        advice = ", such as its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module{advice}")
    parts = outermost_models(model)
    if not parts:
        raise ValueError(f"{type(model).__name__} holds no transformers model to unpad")
    ends = ends_read(x for x in _down_to_models(model) if x not in parts)
    trials = []
    for part in parts:
        try:
            trials.append(_tried(part))
        except UnsupportedError as error:
            reason = f"{error}{_advice(model, part, error)}"
            raise ValueError(f"cannot unpad {type(part).__name__}: {reason}") from error.__cause__
    if model not in parts and is_users(type(model).forward) and takes(model, "input_ids", "attention_mask"):
        whole, unpadded = twin_of(model), twin_of(model)
        for part in outermost_models(whole):
            _install(part, [], Findings())
        _install_all(outermost_models(unpadded), trials, ends)
        if holder_reads_padding(whole, unpadded, parts[0]):
            reason = "it reads its model's outputs at the padding, so leave those out there with attention_mask"
            raise ValueError(f"cannot unpad {type(model).__name__}: {reason}")
    _install_all(parts, trials, ends)
    for part in parts:
        _loading.review(part)
    return model


def _install_all(parts: list[PreTrainedModel], trials: list[tuple[list[str], Findings]], ends: set[int]) -> None:
    for part, (backbones, findings) in zip(parts, trials, strict=True):
        earlier = getattr(installed_forward(part), "findings", findings).ends
        _install(part, backbones, findings._replace(ends=tuple(ends.union(earlier))))


def outermost_models(module: nn.Module) -> list[Any]:
    return [x for x in dict.fromkeys(_down_to_models(module)) if _can_be_tried(x)]


def _can_be_tried(module: nn.Module) -> TypeGuard[PreTrainedModel]:
    """A user's subclass with arguments of its own counts as a plain module around the models that it holds."""
    if not isinstance(module, PreTrainedModel):
        return False
    is_usual = not is_users(type(module).forward) or takes(module, "input_ids", "attention_mask")
    return is_usual or _loading.models_in(module) == [module]


def _down_to_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost transformers models, and every module outside them."""
    yield module
    if not _can_be_tried(module):
        for child in module.children():
            yield from _down_to_models(child)


def _passes(model: Any) -> bool:
    try:
        _tried(model)
    except UnsupportedError:
        return False
    return True


def _advice(model: nn.Module, refused: PreTrainedModel, error: UnsupportedError) -> str:
    backbones = [x for x in _loading.models_in(refused) if is_innermost(x)]
    if isinstance(error, PaddingIsReadError):
        if refused not in backbones and not refused.config.is_encoder_decoder and all(map(_passes, backbones)):
            return ". Its head reads the outputs at the padding, so leave those out there with attention_mask"
        mixer = next((f", and {name} is {kind}" for x in backbones for name, kind in _mixers(x)), "")
        return f"{mixer}. To pad less, put texts of like length in each batch"
    tower = getattr(refused, "text_model", None)
    if isinstance(tower, PreTrainedModel) and _passes(tower):
        name = next(name for name, x in model.named_modules(prefix="model") if x is tower)
        return f"; unpad its text tower, {name}, instead"
    return ""


def _mixers(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Their names and kinds."""
    for name, module in model.named_modules():
        yield from ((name, _MIXERS[x.__module__]) for x in type(module).__mro__ if x.__module__ in _MIXERS)


def _unsupported_reason(backbone: Any) -> str | None:
    """What the trial could miss."""
    config = backbone.config
    if any("BlockSparseAttention" in type(x).__name__ for x in backbone.modules()):
        return 'its sparse attention reads the last block of the padded batch; use attention_type="original_full"'
    for name, kind in _mixers(backbone):
        if kind is _NORM:
            return f"{name} is {kind}, which counts the padding in training"
        if backbone.dtype.itemsize < 4:
            return (
                f"{name} is {kind}, and a 16-bit trial could miss that it reads the padding; unpad it in float32 first"
            )
    return next((reason for name, reason in _DEPENDS_ON_LENGTH.items() if getattr(config, name, None)), None)


def _may_pack(model: PreTrainedModel) -> bool:
    """Whether all that mixes its tokens seems to be Headwise's attention. The trial then decides."""
    if _loading.unsupported_reason(model) or _loading.own_attention(model) or any(_mixers(model)):
        return False
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return False
    # The trial's texts are too short to show all that attention may do with positions that it counts itself.
    kinds: set[type] = {type(x) for layer in layers_of(model) for x in layer.modules()}
    return bool(kinds) and not any(is_caller(x) and "arange" in vocabulary(x) for x in kinds)


def _install(model: PreTrainedModel, backbones: list[str], findings: Findings) -> None:
    """`backbones` are the names of the models that skip the padding."""
    is_served, head = _loading.unsupported_reason(model) is None, model.get_output_embeddings()
    if type(head) is nn.Linear and installed_forward(head) is None:
        head.forward = HeadForward(head)  # type: ignore[method-assign]
    chosen = [model.get_submodule(name) for name in backbones]
    for layer in (x for part in chosen if findings.packs for x in layers_of(part)):
        if installed_forward(layer) is None:
            layer.forward = LayerForward(layer)
    for part in _loading.models_in(model):
        if is_served:
            _compat.set_implementation(part.config, _compat.NAME)
        if any(x in chosen for x in part.modules()):
            forward: Any = installed_forward(part)
            if forward is None:
                forward = part.forward = ModelForward(part)
            forward.is_backbone = part in chosen
            forward.findings = findings if part is model else findings._replace(label_shifts=None, ends=())


def _tried(model: PreTrainedModel) -> tuple[list[str], Findings]:
    """The names of its backbones, and what the trial found."""
    if model.main_input_name != "input_ids":
        raise UnsupportedError(f"it takes {model.main_input_name}, not tokens")
    models = {name: x for name, x in model.named_modules() if isinstance(x, PreTrainedModel) and takes_tokens(x)}
    backbones = [name for name, x in models.items() if is_innermost(x)]
    if not backbones:
        raise UnsupportedError("it takes no attention_mask for its input_ids, so it reads padding like any token")
    for name in backbones:
        if reason := _unsupported_reason(models[name]):
            raise UnsupportedError(reason)
    may_pack = _may_pack(model)
    while True:
        twin = twin_of(model)
        _install(twin, backbones, Findings(packs=may_pack))
        try:
            return backbones, try_out(twin, may_pack)
        except MaskIsNotPlainError:
            # A model that builds its backbone's masks, as many for images and text do, takes the backbone's place.
            around = [name for name in models if backbones[0].startswith(f"{name}.")]
            if not around:
                raise
            backbones = around[-1:]
