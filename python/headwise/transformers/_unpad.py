"""Settles whether a model's layers can run on packed texts, and makes them."""

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from . import _loading
from ._unpadded import (
    Forward,
    HeadForward,
    LayerForward,
    ModelForward,
    PaddedRunWarning,
    Pooling,
    Run,
    current_run,
    end_token,
    pooled_positions,
)

Model = TypeVar("Model", bound=nn.Module)

#: By the module of PyTorch that defines them, the layers that read other tokens than their own.
_MIXERS = {
    "torch.nn.modules.conv": "a convolution",
    "torch.nn.modules.pooling": "pooling",
    "torch.nn.modules.rnn": "recurrent",
    "torch.nn.modules.batchnorm": "a norm over all tokens",
    "torch.nn.modules.instancenorm": "a norm over all tokens",
}
#: Padding on the right, nowhere, on the left and inside.
_TRIALS = (("11111111111", "11110000000", "11001110100"), ("00000111111", "11111111100", "01100111011"))


def unpad(model: Model) -> Model:
    """Switch `model` to Headwise and run its layers on the real tokens alone. It works in place, and returns `model`.

    Calls take the usual padded batch and give the usual outputs, with zeros at the padding. `model` is a transformers
    model, or a module that holds some, such as a `SentenceTransformer`.

    Raises:
        ValueError: If tokens mix outside Headwise's attention. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    parts = list(dict.fromkeys(_outermost_models(model)))
    if not parts:
        raise ValueError(f"{type(model).__name__} holds no transformers model to unpad")
    for part in parts:
        if reason := _obstacle(part):
            raise _refusal(part, reason)
    for part, pooling in [(part, _pooling_by_trial(part)) for part in parts]:
        _install(part, pooling)
    return model


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(f"cannot unpad {type(model).__name__}: {reason}")


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _layers(module: nn.Module) -> list[nn.Module]:
    """The blocks of attention and a feed-forward network: those that transformers marks, or else the innermost."""
    found = []
    for child in module.children():
        if any(_loading.is_caller(type(x)) for x in child.modules()):
            inner = [] if isinstance(child, GradientCheckpointingLayer) else _layers(child)
            found += inner or ([child] if isinstance(module, nn.ModuleList) else [])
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


def _install(model: PreTrainedModel, pooling: Pooling) -> None:
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    head = model.get_output_embeddings()
    kinds: list[tuple[type[Forward], list[Any]]] = [
        (ModelForward, models),
        (LayerForward, _layers(model)),
        (HeadForward, [head] if type(head) is nn.Linear else []),
    ]
    for kind, modules in kinds:
        for module in modules:
            if not isinstance(vars(module).get("forward"), Forward):
                module.forward = kind(module)
    for part in models:
        part.config._attn_implementation = _loading.NAME
        part.forward.pooling = pooling


def _twin(module: Any, memo: dict[int, Any]) -> Any:
    """It shares the weights, but has configs of its own, and none of the hooks."""
    if id(module) not in memo:
        twin = memo[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, memo)
            elif name == "_modules":
                value = {key: x if x is None else _twin(x, memo) for key, x in value.items()}
            elif isinstance(value, dict):
                value = OrderedDict() if "hooks" in name else copy.copy(value)
            if name not in ("forward", "_compiled_call_impl", "_output_capturing_hooks_installed"):
                vars(twin)[name] = value
    return memo[id(module)]


def _trial_inputs(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    config = model.config.get_text_config()
    for rows, has_filler in zip(_TRIALS, (True, False), strict=True):
        real = torch.tensor([[x == "1" for x in row] for row in rows])
        # Low numbers are often special tokens.
        bounds = config.vocab_size // 4, config.vocab_size // 2 + 1
        tokens = torch.randint(*bounds, real.shape, generator=torch.Generator().manual_seed(0))
        if has_filler and getattr(config, "pad_token_id", None) in range(config.vocab_size):
            tokens = tokens.where(real, config.pad_token_id)
        elif not has_filler:  # Tokens that a head may look for, in the padding.
            tokens[1, -2], tokens[2, 3] = max(end_token(config), 0), bounds[1]
        yield {"input_ids": tokens.to(model.device), "attention_mask": real.long().to(model.device)}


def _outputs(model: PreTrainedModel, inputs: dict[str, Tensor], run: Run) -> dict[str, Tensor]:
    """At the real tokens."""
    real = inputs["attention_mask"].bool()
    if type(model).__name__.endswith("ForMultipleChoice"):
        inputs = {name: x[None] for name, x in inputs.items()}
    token = current_run.set(run)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if run.obstacle else "error", PaddedRunWarning)
            found = dict(model(**inputs, output_hidden_states=True, return_dict=True))
    finally:
        current_run.reset(token)
    if run.obstacle is None and run.packing is None:
        raise ValueError("its layers are not given the padding")
    found |= {f"hidden_states[{index}]": x for index, x in enumerate(found.get("hidden_states") or ())}
    tensors = {name: x for name, x in found.items() if isinstance(x, Tensor) and x.is_floating_point()}
    return {name: x[real] if x.shape[:2] == real.shape else x for name, x in tensors.items()}


def _differing_output(model: PreTrainedModel, pooling: Pooling) -> str | None:
    tolerance = 1e-4 if model.dtype.itemsize >= 4 else 4 * torch.finfo(model.dtype).eps
    for inputs in _trial_inputs(model):
        expected = _outputs(model, inputs, Run("it is the reference"))
        actual = _outputs(model, inputs, Run(None, pooled_positions(model, pooling, inputs["input_ids"])))
        for name, x in expected.items():
            if x.shape != actual[name].shape or not (x - actual[name]).abs().max() <= tolerance * x.abs().max():
                return name
    return None


def _pooling_by_trial(model: PreTrainedModel) -> Pooling:
    """Runs small batches both ways, which finds what the names of the layers do not show."""
    twin = _twin(model, {}).eval()
    _install(twin, None)
    for config in (x for part in twin.modules() if isinstance(x := getattr(part, "config", None), PreTrainedConfig)):
        vars(config).update(use_cache=False, output_attentions=False, output_router_logits=False)
        if getattr(config, "pad_token_id", 0) is None:  # A decoder's classifier takes no batch without one.
            config.pad_token_id = 0
    poolings: tuple[Pooling, ...] = (None, "first", "last", "end", "highest")
    for pooling in poolings:
        try:
            with torch.no_grad(), torch.random.fork_rng([]), torch.autocast(model.device.type, enabled=False):
                name = _differing_output(twin, pooling)
        except PaddedRunWarning as warning:
            raise _refusal(model, warning.args[0]) from None
        except Exception as error:
            raise _refusal(model, f"a trial on a padded batch failed with {type(error).__name__}: {error}") from error
        if name is None:
            return pooling
    raise _refusal(model, f"its tokens mix outside attention, or it reads the padding: {name} differs in a trial")
