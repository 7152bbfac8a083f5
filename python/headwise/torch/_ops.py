"""The engine as `torch.library` operators, for compilation, export, transforms and tensor subclasses.

Exported programs hold the schemas, so those only ever grow at their ends, with defaults. Only this file knows an
argument's place; the others go by its name. Without v the result is the attention weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.options import DIFFERENTIABLE, TABLE, Options
from . import _kernels
from ._routes.composite.blocks import output_shape

#: The arguments that get gradients, in the order of the backward operator's results.
GRADIENTS = ("q", "k", "v", *DIFFERENTIABLE)
UPSTREAM = ("output", "statistics", "output_gradient", "lse_gradient")
#: The options after these were added later, and so follow the operators' own arguments.
_LEADING_OPTIONS = Options._fields.index("dropout") + 1
_TYPES = {"flag": "bool", "position": "SymInt", "number": "float", "name": "str"}

library = torch.library.Library("headwise", "DEF")


def arguments(q: Any, k: Any, v: Any, options: Sequence[Any], rows: Any, *own: Any) -> tuple[Any, ...]:
    """In the order of either operator's schema. `own` are those that only one of the two has."""
    values = tuple(options)
    return q, k, v, rows, *values[:_LEADING_OPTIONS], *own, *values[_LEADING_OPTIONS:]


def _declare(name: str, own: str, results: int) -> tuple[Any, tuple[str, ...]]:
    """The operator, and the names of its arguments."""
    options = []
    for place, (option, default) in enumerate(Options._field_defaults.items()):
        declaration = f"{_TYPES.get(TABLE[option].kind, 'Tensor')}{'?' if default is None else ''} {option}"
        options.append(declaration if place < _LEADING_OPTIONS else f"{declaration}={default}")
    declarations = arguments("Tensor q", "Tensor k", "Tensor? v", options, "Tensor? rows", *own.split(", "))
    schema = f"{name}({', '.join(declarations)}) -> ({', '.join(['Tensor'] * results)})"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    return getattr(torch.ops.headwise, name).default, tuple(x.split()[1].partition("=")[0] for x in declarations)


attention, FORWARD = _declare("attention", "bool want_lse, bool want_statistics", 3)
attention_backward, BACKWARD = _declare(
    "attention_backward",
    "Tensor output, Tensor statistics, Tensor output_gradient, Tensor? lse_gradient, bool[] wanted",
    len(GRADIENTS),
)


def bind(names: Sequence[str], arguments: Sequence[Any]) -> dict[str, Any]:
    """An operator's arguments by name. The dispatcher leaves out defaults at the end."""
    return Options._field_defaults | dict(zip(names, arguments, strict=False))


def call_of(named: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor | None, Options, Tensor | None]:
    """q, k, v, the options and the rows, from what `bind` gives."""
    return named["q"], named["k"], named["v"], Options._make([named[name] for name in TABLE]), named["rows"]


def _filled(results: Sequence[Tensor | None], q: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so what was not asked for is empty."""
    return tuple(q.new_empty(0) if result is None else result for result in results)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    named = bind(FORWARD, arguments)
    return _filled(_kernels.forward(*call_of(named), named["want_lse"], named["want_statistics"]), named["q"])


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    named = bind(BACKWARD, arguments)
    upstream = [named[name] for name in UPSTREAM]
    return _filled(_kernels.backward(*call_of(named), upstream, named["wanted"]), named["q"])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    named = bind(FORWARD, arguments)
    q, k, v, options, rows = call_of(named)
    shape = output_shape(q, k, v, options, rows)
    return _filled(_kernels.empty_results(q, v, shape, named["want_lse"], named["want_statistics"]), q)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    named = bind(BACKWARD, arguments)
    q, k, v, options, _ = call_of(named)
    return _filled(_kernels.empty_gradients(q, k, v, options, named["wanted"]), q)


library.impl("attention", _forward, "CompositeExplicitAutograd")
library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _fake_forward, lib=library)
torch.library.register_fake(attention_backward, _fake_backward, lib=library)
