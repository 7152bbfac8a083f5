"""Attention, and its weights, on NumPy arrays or PyTorch tensors."""

import inspect
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from .frameworks import framework_of
from .options import KEYWORDS, ArrayLike, OptionArguments, collect
from .quantized import Quantized, unwrapped
from .scalars import as_flag

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


@overload
def attention(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[OptionArguments]",
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    return_lse: Literal[True],
    **options: "Unpack[OptionArguments]",
) -> tuple[Array, Array]: ...
def attention(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: "Unpack[OptionArguments]") -> Any:
    """Exact softmax(scale·q·kᵀ + bias)·v, in memory that is linear in the length.

    Args:
        q, k, v: `[..., heads, length, head size]`. Leading dimensions broadcast, and k and v may have fewer
            heads than q, another floating type, or be `Quantized`. The result is of q's kind and type, and under
            PyTorch it has gradients.
        return_lse: Also return each row's natural log-sum-exp, `[..., heads, queries]`.
    """
    try:
        framework = framework_of("q", q)
    except TypeError:
        if not hasattr(q, "tracer"):
            raise
        # torch.fx cannot trace the checks of a call, so it gets one node for the whole of it.
        return q.tracer.create_proxy("call_function", attention, (q, k, v), {**options, "return_lse": return_lse})
    if v is None:
        raise TypeError("v is None; expected an array like q")
    checked = collect(framework, q, options, False)
    if type(k) is not type(q) or type(v) is not type(q):  # Either may be `Quantized`.
        k, v, checked = unwrapped(k, v, checked)
    if return_lse is False or not as_flag("return_lse", return_lse):
        return framework.attend(q, k, v, checked, False)[0]
    return framework.attend(q, k, v, checked, True)


def _spell_out_options(function: Any) -> None:
    """For `help` and `inspect.signature`."""
    signature = inspect.signature(function)
    *inputs, return_lse, _ = signature.parameters.values()
    options = [
        inspect.Parameter(name, return_lse.kind, default=KEYWORDS[name], annotation=annotation)
        for name, annotation in OptionArguments.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*inputs, *options, return_lse])
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(OptionArguments)}"


_spell_out_options(attention)


def varlen_attention(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    query_starts: ArrayLike,
    key_starts: ArrayLike | None = None,
    *,
    key_lengths: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`attention` on sequences of different lengths, with no padding. Each one's last query stands at its last key.

    Args:
        q, k, v: `[tokens, heads, size]`, with the sequences one after another. So is the result.
        query_starts: Each sequence's first token in q, and then the number of tokens.
        key_starts: The same for k and v; `query_starts` by default.
        key_lengths: One for each sequence, which then has only so many of its keys.
        block_table: In place of `key_starts`, `[sequences, pages]`: each sequence's pages in k and v, which are
            then `[pages, page length, key heads, size]`. It needs `key_lengths`, and has no gradients.
        return_lse: Also return each row's natural log-sum-exp, `[tokens, heads]`.
        options: Those of `attention`, but for `mask`, `bias`, `offset` and `segments`.
    """
    framework = framework_of("q", q)
    for name, value in (("v", v), ("query_starts", query_starts)):
        if value is None:
            raise TypeError(f"{name} is None; expected an array")
    k, v, checked = unwrapped(k, v, collect(framework, q, options, False))
    places = {
        "query_starts": query_starts,
        "key_starts": key_starts,
        "key_lengths": key_lengths,
        "block_table": block_table,
    }
    checked = checked._replace(**{name: framework.as_array(name, x, q) for name, x in places.items() if x is not None})
    want_lse = as_flag("return_lse", return_lse)
    result = framework.attend(q, k, v, checked, want_lse)
    return result if want_lse else result[0]


def attention_weights(
    q: Array,
    k: Array | Quantized,
    *,
    rows: ArrayLike | slice | None = None,
    return_lse: bool = False,
    **options: "Unpack[OptionArguments]",
) -> Any:
    """The weights that `attention` multiplies v by, after dropout: `[..., heads, len(rows), keys]`.

    `rows` picks queries as an index would: a slice, or integers in any order, where negative ones count from
    the end. All of them by default. The other arguments are those of `attention`.
    """
    framework = framework_of("q", q)
    k, _, checked = unwrapped(k, None, collect(framework, q, options))
    want_lse = as_flag("return_lse", return_lse)
    result = framework.attend(q, k, None, checked, want_lse, None if rows is None else _row_indices(q, rows))
    return result if want_lse else result[0]


def _row_indices(q: Any, rows: Any) -> Any:
    queries = q.shape[-2] if q.ndim >= 2 else 0
    indices = framework_of("q", q).as_array("rows", range(queries)[rows] if isinstance(rows, slice) else rows, q)
    if indices.ndim != 1 or not str(indices.dtype).endswith(("int32", "int64")):
        raise TypeError(f"rows has shape {list(indices.shape)} and type {indices.dtype}; expected a list of integers")
    return indices + queries * ((indices < 0) & (indices >= -queries))
