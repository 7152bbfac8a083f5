"""headwise.write_worksheet: the whole calculation as a spreadsheet of live formulas."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..._engine.scalars import as_flag, bounded_integer
from ..._io.files import StrPath, check_writable
from ..._models.model import Model, checked_seed, checked_text
from .drawn import Side, draw_example, numbered
from .example import MOST_HEADS, MOST_TOKENS, MOST_WIDTH, Example

_STEPS = (
    "q", "k", "v", "scores", "scaled", "maximum", "exponentials", "sum", "weights", "heads", "concatenation", "output"
)  # fmt: skip
_STEP_GROUPS = {"softmax": ("maximum", "exponentials", "sum", "weights"), "all": _STEPS}
_USUAL_BLANKS = ("scores", "weights", "heads")
#: A step that only copies another would give its answers away.
_COPIES = {"scaled": "mask", "heads": "concatenation"}


def _blanks(exercise: bool | str | Iterable[str]) -> set[str]:
    if isinstance(exercise, bool):
        exercise = _USUAL_BLANKS * exercise
    blanks: set[str] = set()
    for name in (exercise if isinstance(exercise, str) else ",".join(exercise)).lower().replace(",", " ").split():
        if name not in (*_STEPS, *_STEP_GROUPS):
            raise ValueError(f"exercise names the step {name!r}; expected any of {', '.join((*_STEPS, *_STEP_GROUPS))}")
        blanks.update(_STEP_GROUPS.get(name, [name]))
    return blanks | {copy for name, copy in _COPIES.items() if name in blanks}


def _read_matrix(name: str, given: Any, sheet: str | None, encoding: str | None) -> tuple[list[str] | None, Any]:
    from ..._models.data.arrays import numeric
    from .matrix_file import read_matrix

    if isinstance(given, (str, os.PathLike)):
        return read_matrix(Path(given), name.title(), sheet, encoding)
    matrix = numeric(name, given).astype(np.float64)
    if matrix.ndim != 2 or not 1 <= len(matrix) <= MOST_TOKENS or not 1 <= matrix.shape[1] <= MOST_WIDTH:
        raise ValueError(f"{name} has shape {list(matrix.shape)}; expected up to [{MOST_TOKENS}, {MOST_WIDTH}]")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} holds a number that is not finite")
    return None, matrix


def _side(
    name: str, count: int | None, text: str | None, given: Any, sheet: str | None = None, encoding: str | None = None
) -> Side | None:
    """The input or the context, from whichever of a count, a text and a matrix there are."""
    prefix = "" if name == "input" else "context_"
    labels, matrix = (None, None) if given is None else _read_matrix(name, given, sheet, encoding)
    counts = {} if matrix is None else {name: len(matrix)}
    if text is not None:
        labels = checked_text(text).split()
        counts[f"{prefix}text"] = bounded_integer(f"the number of words in {prefix}text", len(labels), 1, MOST_TOKENS)
    if count is not None:
        counts[f"{prefix}tokens"] = bounded_integer(f"{prefix}tokens", count, 1, MOST_TOKENS)
    if len(set(counts.values())) > 1:
        given_counts = " and ".join(f"{source} gives {n} tokens" for source, n in counts.items())
        raise ValueError(f"{given_counts}; they must agree")
    return Side(labels or numbered(max(counts.values()), prefix[:-1] or "token"), matrix) if counts else None


def _refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} cannot be given {reason}")


def _drawn(x: Side, context: Side | None, width: Any, heads: Any, kv_heads: Any, causal: bool, seed: int) -> Example:
    if x.matrix is not None and width not in (None, x.matrix.shape[1]):
        raise ValueError(f"width is {width}, and the input has {x.matrix.shape[1]} columns")
    if causal and context is not None and len(context.labels) != len(x.labels):
        raise ValueError("causal hides later tokens, which means nothing for a context of another length")
    heads = None if heads is None else bounded_integer("heads", heads, 1, MOST_HEADS)
    if width is None:
        width = max(4, 2 * (heads or 1)) if x.matrix is None else x.matrix.shape[1]
    width = bounded_integer("width", width, 1, MOST_WIDTH)
    heads = heads or 2 - width % 2
    kv_heads = heads if kv_heads is None else bounded_integer("kv_heads", kv_heads, 1, heads)
    return draw_example(x, context, width, heads, kv_heads, causal, seed)


def write_worksheet(
    path: StrPath,
    *,
    tokens: int | None = None,
    text: str | None = None,
    input: Any = None,  # noqa: A002
    width: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    context_tokens: int | None = None,
    context_text: str | None = None,
    context: Any = None,
    model: Model | StrPath | None = None,
    layer: int | None = None,
    data: Any = None,
    sample: int = 0,
    exercise: bool | str | Iterable[str] = False,
    seed: int = 0,
    on_progress: Callable[[int, int], object] | None = None,
    sheet: str | None = None,
    solution: bool = True,
    encoding: str | None = None,
) -> None:
    """Writes an xlsx file in which only the inputs and weights are constants.

    Args:
        tokens, text, input: A count, words to label the rows with, or a matrix (an array, or a CSV or xlsx file).
        context_tokens, context_text, context: The same for what cross-attention looks at.
        model, layer: Take the weights of this attention layer, counted from 0. With `text`, or a `sample` of `data`,
            the input is what the model gives that layer.
        exercise: True, or the steps to leave blank.
        on_progress: Gets the cells written so far, and their total.
        sheet: Of the workbook that is `input` or `data`, or else `context`.
        solution: False leaves an exercise's answers out of the file, and with them the marking.
        encoding: Of a text file that is not Unicode, such as "cp1252".
    """
    from ..._models.data import Reader
    from .trained import TrainedLayer
    from .workbook import write_workbook

    target, seed, causal, blanks = Path(path), checked_seed(seed), as_flag("causal", causal), _blanks(exercise)
    check_writable(target, *(Path(x) for x in (input, context, model, data) if isinstance(x, (str, os.PathLike))))
    if isinstance(model, Model):
        check_writable(target, *model._files())
    if target.suffix.lower() != ".xlsx":
        raise ValueError(f"{target} does not end in .xlsx, which spreadsheets need to open it")

    if not as_flag("solution", solution) and not blanks:
        raise ValueError("only an exercise has a solution to leave out")

    def sides() -> tuple[Side, Side | None]:
        x = _side("input", tokens, text, input, sheet, encoding) or Side(["the", "cat", "sat"])
        return x, _side("context", context_tokens, context_text, context, sheet if input is None else None, encoding)

    if data is None and input is None and context is None:
        _refuse("without a workbook", sheet=sheet)
    if data is None:
        _refuse("without data", sample=sample or None)
    if model is None:
        _refuse("without a model", layer=layer, data=data)
        example = _drawn(*sides(), width, heads, kv_heads, causal, seed)
    else:
        _refuse("with a model, which has its own", width=width, heads=heads, kv_heads=kv_heads, causal=causal or None)
        model = model if isinstance(model, Model) else Model.load(model, seed=seed)
        trained = TrainedLayer(model, bounded_integer("layer", layer or 0, 0, 2**31))
        if data is not None or (text is not None and input is None):
            others = {"context_tokens": context_tokens, "context_text": context_text, "context": context}
            _refuse("with the text or data that a model runs on", tokens=tokens, input=input, **others)
            _refuse("with data", text=None if data is None else text)
            reader = Reader(model._core, False, sheet=sheet, encoding=encoding)
            given = checked_text(text) if data is None else reader.open(data).inputs()
            example = trained.on_sample(given, bounded_integer("sample", sample, 0, 2**62))
        else:
            x, other = sides()
            if other is None and trained.is_cross:
                other = Side(numbered(4, "context"))
            example = trained.on_matrices(x, other, seed)
    write_workbook(target, example, blanks, solution, on_progress or (lambda done, total: None))
