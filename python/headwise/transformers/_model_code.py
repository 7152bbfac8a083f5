"""What can be learned of a model's code without running it."""

import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

#: The objects that are looked at in the search for one wrapped method.
_MOST_SEARCHED = 1000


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


def _held_by(x: Any) -> list[Any]:
    """Where a wrapper may keep the function that it wraps."""
    if isinstance(x, FunctionType):
        named = [x.__globals__.get(name) for name in _words(x.__code__) if isinstance(name, str)]
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, vars(x), *named]
    if isinstance(x, functools.partial | functools.partialmethod):
        return [x.func, x.args, x.keywords]
    if isinstance(x, CellType | MethodType | dict | list | tuple):
        return gc.get_referents(x)
    is_wrapper = callable(x) and not isinstance(x, type | torch.nn.Module)
    return [getattr(x, "__dict__", None)] if is_wrapper else []


def _original(layer: type, name: str, member: Any) -> Any:
    """The method `name` as a class of `layer` defined it, which `member` is or wraps. None if it cannot be found."""
    names = {f"{base.__qualname__}.{name}" for base in layer.__mro__}
    reached = [member]
    for x in itertools.islice(reached, _MOST_SEARCHED):  # It grows, so the nearest come first.
        if isinstance(x, FunctionType) and x.__qualname__ in names:
            return x
        reached += [held for held in _held_by(x) if held is not None]
    return None


def is_replaced(layer: type) -> bool:
    """Whether other code has taken the place of its `forward`, which cannot be found behind that."""
    forward = inspect.getattr_static(layer, "forward")
    return forward is not torch.nn.Module.forward and _original(layer, "forward", forward) is None


@functools.cache
def _named_functions(layer: type) -> list[FunctionType]:
    """A layer's methods, overridden ones aside and wrapped ones included, and the functions that those name."""
    bases = [base for base in layer.__mro__ if base not in (*torch.nn.Module.__mro__, *PreTrainedModel.__mro__)]
    members = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    originals = [_original(layer, name, x) for name, x in members.items() if name == "forward" or inspect.isfunction(x)]
    methods = list(dict.fromkeys(_functions([*originals, *members.values()])))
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
def place_of_eager(layer: type) -> tuple[str, str] | None:
    """The module and the name by which a layer finds its "eager" function, perhaps in an overridden method."""
    for function in (x for base in layer.__mro__ for x in _named_functions(base)):
        place = function.__globals__.get("__name__", "")
        for name in function.__code__.co_names:
            found = function.__globals__.get(name)
            is_named = callable(found) and "eager_attention" in f"{name} {getattr(found, '__name__', '')}"
            if is_named and getattr(sys.modules.get(place), name, None) is found:
                return place, name
    return None


@functools.cache
def eager_attention(layer: type) -> Any:
    """The function that a layer calls under "eager", with its wrappers, or None."""
    place = place_of_eager(layer)
    return place and getattr(sys.modules[place[0]], place[1])


@functools.cache
def unknown_keyword(function: Any, given: tuple[str, ...], known: tuple[str, ...], positional: int = 0) -> str | None:
    """A keyword of a host's `function` that would be dropped if Headwise took the place of this call.

    The ones that it looks up in its `**kwargs` are among its constants. One that is on by default always counts.
    """
    signatures = [inspect.signature(function, follow_wrapped=inner).parameters.values() for inner in (False, True)]
    named = [x for each in signatures for i, x in enumerate(each) if i >= positional or x.kind is x.KEYWORD_ONLY]
    constants = [x for inner in _functions([function]) for x in inner.__code__.co_consts if isinstance(x, str)]
    read = [x.name for x in named] + constants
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
