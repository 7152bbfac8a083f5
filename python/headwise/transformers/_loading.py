"""Settles, as a model is built or switched, whether Headwise can serve it."""

import sys
import traceback
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._engine.fallback import report_fallback
from . import _compat
from ._compat import NAME, implementation, set_implementation
from ._model_code import caller_of, has_own_attention, is_caller, is_model_code, is_replaced, vocabulary

#: Marks a layer that gives a query that sees no key the mean of the values, as eager does. Pickles hold it.
AVERAGES = "_headwise_padding_is_read"


def models_in(module: nn.Module) -> list[Any]:
    return [x for x in module.modules() if isinstance(x, PreTrainedModel)]


def _tables_of_layers(model: PreTrainedModel) -> list[dict[str, type]]:
    """Some models look their class of attention layer up by the name."""
    names = vars(sys.modules.get(type(model).__module__, nn))
    return [x for key, x in names.items() if key.endswith("ATTENTION_CLASSES") and isinstance(x, dict) and "eager" in x]


def unsupported_reason(model: PreTrainedModel) -> str | None:
    """Why none of a model's attention can run on Headwise."""
    subject = f"the {model.config.model_type or type(model).__name__} model"
    layers: set[type] = {type(x) for x in model.modules()}
    if not any(map(is_caller, layers)):
        if replaced := sorted(x.__name__ for x in layers if "Attention" in x.__name__ and is_replaced(x)):
            return f"{subject} has had {replaced[0]}.forward replaced by code that Headwise cannot follow"
        return f"{subject} has no attention that transformers lets Headwise replace"
    if any(layer in layers and not is_caller(layer) for table in _tables_of_layers(model) for layer in table.values()):
        return f"{subject} chooses among attention classes of its own"
    # It builds its mask of those only under the names "eager" and "sdpa".
    if any(is_caller(x) and "block_indices" in vocabulary(x) for x in layers):
        return f"{subject} selects blocks of keys by index"
    return _compat.TOO_OLD


def own_attention(model: nn.Module) -> list[str]:
    """The names of the layers that compute attention themselves."""
    return sorted(layer.__name__ for layer in {type(x) for x in model.modules()} if has_own_attention(layer))


def mark_averaging_layers(module: nn.Module, has_sdpa: bool = True, convolves: bool = False) -> None:
    """Those of a model whose default is eager, and those whose padding a convolution may carry on to real tokens."""
    has_sdpa = _compat.has_sdpa(module) if isinstance(module, PreTrainedModel) else has_sdpa
    convolves |= isinstance(module, nn.ModuleList) and any(isinstance(x, nn.Conv1d) for x in module.modules())
    if (convolves or not has_sdpa) and is_caller(type(module)):
        setattr(module, AVERAGES, True)
    for child in module.children():
        mark_averaging_layers(child, has_sdpa, convolves)


def review(model: PreTrainedModel) -> None:
    """Hands a switched model back to eager if it cannot be served, and says what stays with it."""
    switched = [x for x in models_in(model) if implementation(x.config) == NAME]
    if not switched:
        return
    mark_averaging_layers(model)
    if reason := unsupported_reason(model):
        for part in switched:
            set_implementation(part.config, "eager")
        report_fallback(f"{reason}, so it runs as eager")
    elif _compat.PICKLING.holds() and (own := own_attention(model)):
        report_fallback(f"in {type(model).__name__}, {' and '.join(own)} runs as eager, and the rest on Headwise")


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether another model's constructor is building this one, and will review the whole."""
    owners = (
        x.f_locals.get("self") for x, _ in traceback.walk_stack(sys._getframe()) if x.f_code.co_name == "__init__"
    )
    return any(x is not model and isinstance(x, PreTrainedModel) for x in owners)


@_compat.CHOOSE_ATTENTION
def _choose_and_fill_tables(choose: Any, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    name = choose(model, *args, **kwargs)
    for table in _tables_of_layers(model) if name == NAME else ():
        table.setdefault(NAME, table["eager"])
    return name


@_compat.POST_INIT
def _finish_and_review(post_init: Any, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> None:
    post_init(model, *args, **kwargs)
    if not _is_part_of_another(model):
        review(model)


@_compat.SWITCH_ATTENTION
def _switch_and_review(switch: Any, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    if attn_implementation == NAME and (reason := unsupported_reason(model)):
        report_fallback(f"{reason}, so it keeps the attention that it had")
        return
    switch(model, attn_implementation, *args, **kwargs)
    # Older releases, such as 5.19, pass over parts that hold a copy of the config, as T5's stacks do.
    for part in () if isinstance(attn_implementation, dict) else models_in(model):
        names = {implementation(part.config), implementation(model.config)}
        if type(part.config) is type(model.config) and len(names) == 2 and NAME in names:
            switch(part, attn_implementation, *args, **kwargs)
    review(model)


@_compat.SET_IMPLEMENTATION
def _set_unless_for_maps(assign: Any, config: PreTrainedConfig, name: Any) -> None:
    """For token timestamps, Whisper's `generate` switches to eager and never back. It only needs the maps."""
    if name == "eager" and implementation(config) == NAME:
        caller = caller_of(sys._getframe(), through=("patched", "setattr__"))
        if caller.f_code.co_name == "generate" and is_model_code(caller):
            return
    assign(config, name)


def _registered_name() -> str:
    """Pickles hold this function's name, so it must stay where it is."""
    return NAME


class _ImportingName(str):
    """Unpickling this imports the package, so that the name is registered in a worker process too."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _registered_name, ()


@_compat.CONFIG_STATE
def _state_that_imports(state_of: Any, config: PreTrainedConfig) -> Any:
    return _compat.with_stored_name(state_of(config), _ImportingName(NAME))
