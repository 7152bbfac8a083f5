"""Settles, as a model is built, whether Headwise can serve it.

transformers accepts any registered name for any model, and has no hook for this. So a few of its methods are wrapped,
and do as before for every other name.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .._engine.fallback import report_fallback
from ._model_code import caller_of, is_model_code
from ._version import TOO_OLD

NAME = "headwise"


def _words(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from (
            _words(constant)
            if isinstance(constant, CodeType)
            else constant
            if isinstance(constant, tuple)
            else [constant]
        )


def _functions(members: Iterable[Any]) -> list[FunctionType]:
    unwrapped = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType))
    return [function for function in unwrapped if isinstance(function, FunctionType)]


@functools.cache
def vocabulary(layer: type) -> frozenset[Any]:
    """The names and constants in a layer's methods, and in the functions that those call."""
    bases = [base for base in layer.__mro__ if base not in (*torch.nn.Module.__mro__, *PreTrainedModel.__mro__)]
    methods = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    functions = _functions(methods.values())
    helpers = _functions(
        function.__globals__.get(name) for function in functions for name in function.__code__.co_names
    )
    return frozenset(word for function in functions + helpers for word in _words(function.__code__))


def is_caller(layer: type) -> bool:
    return bool({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"} & vocabulary(layer))


def has_own_attention(layer: type) -> bool:
    signs = {"softmax", "Softmax", "scaled_dot_product_attention", "eager_attention_forward"}
    return "Attention" in layer.__name__ and not is_caller(layer) and bool(signs & vocabulary(layer))


def _tables_of_layers(model: PreTrainedModel) -> list[dict[str, type]]:
    """Some models look their class of attention layer up by the name."""
    names = vars(sys.modules.get(type(model).__module__, torch))
    return [x for key, x in names.items() if key.endswith("ATTENTION_CLASSES") and isinstance(x, dict) and "eager" in x]


def obstacle(model: PreTrainedModel) -> str | None:
    if TOO_OLD:
        return f"cannot be served ({TOO_OLD})"
    layers: set[type] = {type(x) for x in model.modules()}
    if not any(map(is_caller, layers)):
        return "does not call registered attention functions"
    if any(layer in layers and not is_caller(layer) for table in _tables_of_layers(model) for layer in table.values()):
        return "picks attention layers of its own by name"
    # It builds its mask of those only under the names "eager" and "sdpa".
    return (
        "selects blocks of keys by index"
        if any(is_caller(x) and "block_indices" in vocabulary(x) for x in layers)
        else None
    )


def _mark_readers_of_padding(model: PreTrainedModel) -> None:
    """A convolution among the layers may carry what attention gave a padding token on to real ones."""
    for stack in model.modules():
        if isinstance(stack, torch.nn.ModuleList) and any(isinstance(x, torch.nn.Conv1d) for x in stack.modules()):
            for layer in stack.modules():
                if is_caller(type(layer)):
                    layer._headwise_padding_is_read = True  # type: ignore[assignment]


def _review(model: PreTrainedModel) -> None:
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    if all(x.config._attn_implementation != NAME for x in models):
        return
    _mark_readers_of_padding(model)
    if reason := obstacle(model):
        for part in models:
            if part.config._attn_implementation == NAME:
                part.config._attn_implementation = "eager"
        report_fallback(
            f"the {model.config.model_type or type(model).__name__} model {reason}, so it runs as under eager"
        )
    elif own := sorted(layer.__name__ for layer in {type(x) for x in model.modules()} if has_own_attention(layer)):
        report_fallback(f"in {type(model).__name__}, {' and '.join(own)} runs as under eager, and the rest on Headwise")


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether another model's constructor is building this one, and will review the whole."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if owner is not model and isinstance(owner, PreTrainedModel):
            return True
        frame = frame.f_back
    return False


def _registered_name() -> str:
    """Pickles hold this function's name, so it must stay where it is."""
    return NAME


class _ImportingName(str):
    """Unpickling this imports the package, so that the name is registered in a worker process too."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _registered_name, ()


def patch_loading() -> None:
    choose, post_init = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
    switch, name_in_config = PreTrainedModel.set_attn_implementation, PreTrainedConfig._attn_implementation

    @functools.wraps(choose)
    def choose_and_fill_tables(self: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name: str = choose(self, *args, **kwargs)
        for table in _tables_of_layers(self) if name == NAME else ():
            table.setdefault(NAME, table["eager"])
        return name

    @functools.wraps(post_init)
    def post_init_and_review(self: PreTrainedModel) -> None:
        post_init(self)
        if not _is_part_of_another(self):
            _review(self)

    @functools.wraps(switch)
    def switch_and_review(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if attn_implementation == NAME and (reason := obstacle(self)):
            report_fallback(
                f"the {self.config.model_type or type(self).__name__} model {reason}, so it stays as it was"
            )
            return
        switch(self, attn_implementation, *args, **kwargs)
        # Older releases, such as 5.19, pass over parts that hold a copy of the config, as T5's stacks do.
        for part in self.modules():
            if isinstance(part, PreTrainedModel) and type(part.config) is type(self.config):
                names = {part.config._attn_implementation, self.config._attn_implementation}
                if len(names) == 2 and NAME in names and not isinstance(attn_implementation, dict):
                    switch(part, attn_implementation, *args, **kwargs)
        _review(self)

    def set_unless_for_maps(self: PreTrainedConfig, value: Any) -> None:
        # For token timestamps, Whisper's `generate` switches to eager and never back. It only needs the maps.
        if value == "eager" and vars(self).get("_attn_implementation_internal") == NAME:
            caller = caller_of(sys._getframe(), through="setattr__")
            if caller.f_code.co_name == "generate" and is_model_code(caller):
                return
        name_in_config.fset(self, value)

    def state_of(self: PreTrainedConfig) -> Any:
        is_switched = vars(self).get("_attn_implementation_internal") == NAME
        return {**vars(self), "_attn_implementation_internal": _ImportingName(NAME)} if is_switched else vars(self)

    PreTrainedModel.get_correct_attn_implementation = choose_and_fill_tables
    PreTrainedModel.post_init = post_init_and_review
    PreTrainedModel.set_attn_implementation = switch_and_review
    PreTrainedConfig._attn_implementation = name_in_config.setter(set_unless_for_maps)
    PreTrainedConfig.__getstate__ = state_of
