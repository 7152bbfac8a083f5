"""Loads and saves a pruned model. Its files have full shapes, so that transformers alone can load them too."""

import inspect
from typing import Any

from ..._engine.fallback import report_fallback
from .. import _compat
from .._loading import models_in
from .layout import Layer, UnprunableError, attention_layers, blocks_of
from .surgery import CONFIG_KEY, keep_groups
from .trial import try_out

_KEEPS = "is keeping heads that the config lists as pruned"


def _is_zero(layer: Layer, group: int) -> bool:
    return not any(
        blocks.select(getattr(projection, name).detach(), axis, (group,)).any()
        for projection, blocks in layer.projections.items()
        for name, axis in blocks.axes(projection).items()
    )


def remove_listed_heads(model: Any) -> None:
    """Cuts out the heads that the config lists, as far as they are still zeros."""
    layers, listed = attention_layers(model), getattr(model.config, CONFIG_KEY, [])
    if not isinstance(listed, list) or not all(isinstance(heads, list) for heads in listed):
        raise UnprunableError(f"{CONFIG_KEY} in its config is not a list of heads for each layer")
    choice, revived = [], 0
    for layer, heads in zip(layers, listed + [[]] * len(layers), strict=False):
        named = [group for group in layer.kept if all(head in heads for head in layer.heads(group))]
        zeros = [group for group in named if _is_zero(layer, group)]
        revived += (len(named) - len(zeros)) * layer.group_size
        # A layer's code cannot run with no head at all, so one group of zeros stays.
        choice.append(tuple(group for group in layer.kept if group not in zeros) or layer.kept[:1])
    if revived:
        report_fallback(f"{revived} of them in {type(model).__name__} are no longer zeros", outcome=_KEEPS)
    if choice != [layer.kept for layer in layers]:
        try_out(model, choice)
    keep_groups(model, choice)


@_compat.FROM_PRETRAINED
def _load_and_remove(load: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = load(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    # A task's model and its backbone share one config, and the outermost counts.
    for part in {id(x.config): x for x in reversed(models_in(model))}.values():
        is_ours = _compat.implementation(part.config) == _compat.NAME
        if is_ours and hasattr(part.config, CONFIG_KEY):
            try:
                remove_listed_heads(part)
            except UnprunableError as error:
                report_fallback(f"{type(part).__name__} cannot drop them, since {error}", outcome=_KEEPS)
    return result


@_compat.SAVE_PRETRAINED
def _save_full_shapes(save: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    cut = [(path, x, blocks) for path, x in model.named_modules(remove_duplicate=False) if (blocks := blocks_of(x))]
    if not cut:
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    given = call.arguments.get("state_dict")
    state = call.arguments["state_dict"] = dict(model.state_dict() if given is None else given)
    for path, projection, blocks in cut:
        for name, axis in blocks.axes(projection).items():
            key = f"{path}.{name}".replace(f"{_compat.WRAPPED_LAYER}.", "")
            if key in state and state[key].shape == getattr(projection, name).shape:
                state[key] = blocks.padded(state[key].detach(), axis)
    return save(*call.args, **call.kwargs)
