"""The table of options, and the check of their Python types. The engine checks their shapes and values.

The operators' schema, `vmap`, DTensors, the ring and `capture` all follow the table. The signature of `attention`
follows `OptionArguments`.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

import numpy as np

from .hooks import Framework
from .scalars import as_flag, as_integer, as_number

#: A NumPy array, a PyTorch tensor, or nested lists.
ArrayLike = Any
Window = tuple[int | None, int | None] | Sequence[int | None]


class Option(NamedTuple):
    #: The first three are arrays, of the same kind as q. A seed is 64 bits, which under PyTorch may be in a tensor.
    kind: Literal["booleans", "integers", "reals", "seed", "flag", "position", "number", "name"]
    #: Of an array, after the batch.
    axes: tuple[str, ...] = ()
    has_gradient: bool = False
    #: What users call it, if not by its name.
    keyword: str = ""


_SCORES = ("heads", "queries", "keys")


class Options(NamedTuple):
    """The table. Its order is that of the operators' schema, which exported programs hold: add rows at the end."""

    mask: Annotated[Any, Option("booleans", _SCORES)] = None
    bias: Annotated[Any, Option("reals", _SCORES, has_gradient=True)] = None
    offsets: Annotated[Any, Option("integers", keyword="offset")] = None
    key_lengths: Annotated[Any, Option("integers")] = None
    segments: Annotated[Any, Option("integers", ("keys",))] = None
    alibi: Annotated[Any, Option("reals", ("heads",))] = None
    sinks: Annotated[Any, Option("reals", ("heads",), has_gradient=True)] = None
    seed: Annotated[Any, Option("seed")] = None
    causal: Annotated[bool, Option("flag")] = False
    left: Annotated[int | None, Option("position", keyword="window")] = None
    right: Annotated[int | None, Option("position", keyword="window")] = None
    offset: Annotated[int | None, Option("position")] = None
    scale: Annotated[float | None, Option("number")] = None
    softcap: Annotated[float | None, Option("number")] = None
    dropout: Annotated[float, Option("number")] = 0.0
    # These say how k and v are kept, and are no keywords. With a kind, they are the bytes of a `Quantized`.
    key_kind: Annotated[str | None, Option("name")] = None
    value_kind: Annotated[str | None, Option("name")] = None
    query_starts: Annotated[Any, Option("integers")] = None
    key_starts: Annotated[Any, Option("integers")] = None
    block_table: Annotated[Any, Option("integers")] = None


class OptionArguments(TypedDict, total=False):
    """
    Options:
        mask: Booleans, where True attends. Broadcast to `[..., heads, queries, keys]`.
        bias: Added to the scores, and broadcast like `mask`. −inf hides a key.
        causal: Hide the keys after each query's position.
        window: `(left, right)` keeps keys from position − left to position + right. None leaves a side open.
        offset: Query i stands at key position i + offset. An integer, or one for each batch entry. It is
            required when the lengths differ and positions matter.
        key_lengths: One for each batch entry. Keys and values past it are never read.
        segments: `[batch, keys]` integers that never decrease. A query sees only its own segment.
        scale: 1/√(head size) by default.
        softcap: A score becomes softcap·tanh(score/softcap), before the bias and the masks.
        alibi: One slope for each head; adds −slope·|position − key|.
        sinks: One logit for each head, which joins the softmax's denominator only.
        dropout: The share of weights to drop.
        seed: Fixes the dropout pattern. Under PyTorch the default comes from its generator.
    """

    mask: ArrayLike | None
    bias: ArrayLike | None
    causal: bool
    window: Window | None
    offset: int | ArrayLike | None
    key_lengths: ArrayLike | None
    segments: ArrayLike | None
    scale: float | None
    softcap: float | None
    alibi: ArrayLike | None
    sinks: ArrayLike | None
    dropout: float
    seed: int | None


TABLE: dict[str, Option] = {
    name: hint.__metadata__[0]._replace(keyword=hint.__metadata__[0].keyword or name)
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
ARRAYS = tuple(name for name, option in TABLE.items() if option.kind in ("booleans", "integers", "reals"))
DIFFERENTIABLE = tuple(name for name, option in TABLE.items() if option.has_gradient)
#: With their defaults, in the order of the signature.
KEYWORDS: dict[str, Any] = {name: Options._field_defaults.get(name) for name in OptionArguments.__annotations__}
_DEFAULTS = Options()


def arrays_of(options: Options) -> dict[str, Any]:
    """Those that are set."""
    return {name: getattr(options, name) for name in ARRAYS if getattr(options, name) is not None}


def as_keywords(options: Options) -> dict[str, Any]:
    """What `collect` would make these of."""
    given = {TABLE[name].keyword: value for name, value in options._asdict().items() if value is not None}
    sides = (options.left, options.right)
    return KEYWORDS | given | {"window": None if sides == (None, None) else sides}


def collect(framework: Framework, like: Any, keywords: Mapping[str, Any], draws_seed: bool = True) -> Options:
    """Without `draws_seed`, a missing seed stays None, which leaves the pattern to `Framework.attend`."""
    if not keywords:
        return _DEFAULTS
    fields: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in KEYWORDS:
            raise TypeError(f"{name} is not an option; expected one of {', '.join(KEYWORDS)}")
        if value is KEYWORDS[name]:
            continue
        if name == "window":
            fields["left"], fields["right"] = _window_sides(framework, value)
        elif name == "offset" and not framework.is_scalar(value):
            fields["offsets"] = framework.as_array(name, value, like)
        else:
            fields[name] = _checked(framework, name, value, like)
    if draws_seed and "seed" not in fields and fields.get("dropout", 0) > 0:
        fields["seed"] = framework.as_seed(None, like)
    return Options(**fields)


def _checked(framework: Framework, name: str, value: Any, like: Any) -> Any:
    kind = TABLE[name].kind
    if kind == "flag":
        return value is True or as_flag(name, value)
    if kind == "number":
        return as_number(name, value)
    if kind == "position":
        return _position(framework, name, value)
    return framework.as_seed(value, like) if kind == "seed" else framework.as_array(name, value, like)


def _window_sides(framework: Framework, window: Any) -> list[int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected a pair (left, right) of integers or None")
    return [side if side is None else _position(framework, "window", side) for side in window]


def _position(framework: Framework, name: str, value: Any) -> int:
    if not framework.is_scalar(value) or isinstance(value, np.integer):
        return as_integer(name, value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}; expected an integer that fits in 64 bits")
    position: int = value  # Not through int(), which would fix a symbolic size at its present value.
    return position
