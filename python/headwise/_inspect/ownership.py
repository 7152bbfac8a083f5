"""Tells a model's own attention calls from those of any other code that runs beside it, or in its hooks."""

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .._engine.layer import MultiHeadAttention
from .._models.model import Model
from .repeats import frames


def _running_methods() -> Iterator[tuple[Any, CodeType]]:
    """The object and the code of each method that this thread is in, from the innermost.

    Hooks could not tell this: they would have to be on every module of the process, and `model.forward(x)` skips them.
    """
    return ((x.f_locals.get("self"), x.f_code) for x in frames() if x.f_code.co_varnames[:1] == ("self",))


def is_called_within_itself(module: Any) -> bool:
    """Asked in a hook of a PyTorch module, so that its innermost running method is the one that calls the hooks."""
    methods = [code for owner, code in _running_methods() if owner is module]
    return any(code is methods[0] for code in methods[1:])


def _keras_layers(model: Any) -> list[Any]:
    """A Keras model keeps some of its layers in plain lists, where PyTorch does not find them."""
    if not isinstance(model, getattr(sys.modules.get("keras"), "Layer", ())):
        return []
    from ..keras import _all_layers

    return _all_layers(model)


class Ownership:
    """`model` owns the calls whose innermost model is it or a part of it. A function, or None, owns every call."""

    def __init__(self, model: Any) -> None:
        self._module_kinds: tuple[type, ...] = (sys.modules["torch"].nn.Module,) if "torch" in sys.modules else ()
        self._kinds = (*self._module_kinds, Model)
        parts = [model]
        if isinstance(model, self._module_kinds):
            parts = [*model.modules(), *_keras_layers(model)]  # type: ignore[attr-defined]
        else:  # PyTorch cannot list this one among a module's parts, so there it counts as its caller.
            self._kinds += (MultiHeadAttention,)
        self._parts = {id(part): part for part in parts} if isinstance(model, self._kinds) else None

    def has(self, part: Any) -> bool:
        return self._parts is None or id(part) in self._parts

    def has_caller(self) -> bool:
        if self._parts is None:
            return True
        for owner, _ in _running_methods():
            if self.has(owner):
                return True
            # A module without weights, which a `forward` may make on the spot, counts as its caller too.
            if isinstance(owner, self._kinds) and not self._is_weightless(owner):
                return False
        return False

    def _is_weightless(self, owner: Any) -> bool:
        return isinstance(owner, self._module_kinds) and next(owner.parameters(), None) is None  # type: ignore[attr-defined]
