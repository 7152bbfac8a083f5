"""Which ends of a padded batch the modules around a transformers model read.

Their arguments may be unknown, so not all can be tried out. Their code is read as bytecode, since a class that was
typed at a prompt has no source.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

#: Their code reads no padding, or is covered by a trial or by a rule of its own.
_LIBRARIES = {"builtins", "torch", "transformers", "sentence_transformers", "peft", "accelerate", "headwise"}
_ALL = slice(None)
_UNKNOWN = object()


def is_users(thing: Any) -> bool:
    return str(getattr(thing, "__module__", None)).partition(".")[0] not in _LIBRARIES


def ends_read(modules: Iterable[nn.Module]) -> set[int]:
    """0 if one of them reads the first position of the batch, and −1 if one reads the last."""
    ends = set()
    for module in modules:
        kind = type(module)
        # sentence-transformers finds any other token by the mask, and its newer releases the first too.
        names = {x.__name__ for x in kind.__mro__ if x.__module__.startswith("sentence_transformers.")}
        if "Pooling" in names:
            modes = vars(module).get("pooling_mode") or ()
            if vars(module).get("pooling_mode_cls_token") or "cls" in modes:
                ends.add(0)
        if "LogitScore" in names:
            ends.add(-1)
        members = [x for base in kind.__mro__ if is_users(base) for x in vars(base).values()]
        for code in _reachable_code([*members, *vars(module).values()]):
            ends |= {end for index in _indices(code, module) if (end := _end_of(index)) is not None}
    return ends


def _reachable_code(members: list[Any]) -> Iterator[CodeType]:
    """That of the user's functions among `members`, and of those that they name."""
    seen = set()
    while members:
        member = members.pop()
        function = inspect.unwrap(member) if type(member) in (FunctionType, staticmethod, classmethod) else None
        if not isinstance(function, FunctionType) or function in seen or not is_users(function):
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            yield code
            codes += [x for x in code.co_consts if isinstance(x, CodeType)]
            named = [function.__globals__.get(name) for name in code.co_names]
            members += named + [vars(x).get(name) for x in named if inspect.ismodule(x) for name in code.co_names]


def _indices(code: CodeType, module: nn.Module) -> Iterator[tuple[Any, ...]]:
    """The tuples that `code` makes of constants and of the module's own numbers."""
    stack: list[Any] = []
    selects = False
    for step in dis.get_instructions(code):
        name, value = step.opname, step.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(value)
        elif name.startswith("LOAD_FAST"):
            stack.append(module if value == "self" else _UNKNOWN)
        elif name == "LOAD_ATTR" and stack and stack[-1] is module and type(vars(module).get(value)) is int:
            stack[-1] = vars(module)[value]
        elif name in ("BUILD_SLICE", "BUILD_TUPLE") and 0 < value <= len(stack):
            stack[-value:] = [slice(*stack[-value:]) if name == "BUILD_SLICE" else tuple(stack[-value:])]
        elif name != "EXTENDED_ARG":
            if selects and stack[-2:-1] == [1]:
                yield _ALL, stack[-1]
            stack, selects = [], value == "select"
        if stack and type(stack[-1]) is tuple:
            yield stack[-1]


def _end_of(index: tuple[Any, ...]) -> int | None:
    if len(index) == 3 and index[0] is ... and index[2] == _ALL:
        index = (_ALL, index[1])
    if len(index) not in (2, 3) or index[0] != _ALL:
        return None
    if index[1] in (0, slice(1), slice(0, 1)):
        return 0
    return -1 if index[1] in (-1, slice(-1, None)) else None
