"""What can be learned of a model's code without running it."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel


def _words(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        else:
            yield from constant if isinstance(constant, tuple) else [constant]


def _functions(members: Iterable[Any]) -> list[FunctionType]:
    unwrapped = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType))
    return [function for function in unwrapped if isinstance(function, FunctionType)]


@functools.cache
def _named_functions(layer: type) -> list[FunctionType]:
    """A layer's methods, overridden ones aside, and the functions that those name."""
    bases = [base for base in layer.__mro__ if base not in (*torch.nn.Module.__mro__, *PreTrainedModel.__mro__)]
    methods = _functions({name: member for base in reversed(bases) for name, member in vars(base).items()}.values())
    return methods + _functions(x.__globals__.get(name) for x in methods for name in x.__code__.co_names)


@functools.cache
def vocabulary(layer: type) -> frozenset[Any]:
    """The names and constants in those."""
    return frozenset(word for function in _named_functions(layer) for word in _words(function.__code__))


def is_caller(layer: type) -> bool:
    """Whether it calls the attention function that is registered under its config's name."""
    return bool({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"} & vocabulary(layer))


def has_own_attention(layer: type) -> bool:
    signs = {"softmax", "Softmax", "scaled_dot_product_attention", "eager_attention_forward"}
    return "Attention" in layer.__name__ and not is_caller(layer) and bool(signs & vocabulary(layer))


@functools.cache
def eager_attention(layer: type) -> Any:
    """The function that a layer calls under "eager", or None. It may be an overridden method that names it."""
    functions = (x for base in layer.__mro__ for x in _named_functions(base))
    return next((x for x in functions if "eager_attention" in x.__name__ and x.__qualname__ == x.__name__), None)


@functools.cache
def unknown_keyword(function: Any, given: tuple[str, ...], known: tuple[str, ...], positional: int = 0) -> str | None:
    """A keyword of a host's `function` that would be dropped if Headwise took the place of this call.

    The ones that it looks up in its `**kwargs` are among its constants. One that is on by default always counts.
    """
    named = list(inspect.signature(function).parameters.values())[positional:]
    read = [x.name for x in named] + [x for x in inspect.unwrap(function).__code__.co_consts if isinstance(x, str)]
    defaults = [x.name for x in named if all(x.default is not y for y in (None, False, x.empty))]
    return next((name for name in read if name not in known and (name in given or name in defaults)), None)


def is_model_code(frame: FrameType) -> bool:
    """Whether it belongs to a model that comes with transformers, or with a checkpoint."""
    return str(frame.f_globals.get("__name__")).startswith(("transformers.models.", "transformers_modules."))


def caller_of(frame: FrameType, through: str | tuple[str, ...]) -> FrameType:
    """The frame that called `frame`, past any functions whose names end in `through`."""
    frame = frame.f_back or frame
    while frame.f_code.co_name.endswith(through) and frame.f_back is not None:
        frame = frame.f_back
    return frame
