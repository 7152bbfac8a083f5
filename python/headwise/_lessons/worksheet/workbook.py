"""The xlsx file: the worksheet, or an exercise and its solution."""

import io
from collections.abc import Callable, Collection
from pathlib import Path

import xlsxwriter

from ..._io.files import atomic_path
from .example import Example
from .sheet import TOLERANCE, Sheet
from .steps import Calculation

_FONT = {"font_name": "Arial", "font_size": 10}


def _describe(example: Example) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    tokens, width = example.input.matrix.shape
    text = f"{counted(tokens, 'token')} of width {width}, and {counted(example.heads, 'head')}"
    if example.kv_heads != example.heads:
        text += f" that share {counted(example.kv_heads, 'key head')}"
    if example.context is not None:
        text += f", looking at {counted(len(example.context.labels), 'other token')}"
    return f"{text}, from {example.origin}." if example.origin else f"{text}."


def write_workbook(
    path: Path, example: Example, blanks: Collection[str], solution: bool, on_progress: Callable[[int, int], object]
) -> None:
    steps = Calculation(example).steps
    if blanks and not any(step.kind in blanks for step in steps):
        raise ValueError(f"this worksheet has no step {', '.join(sorted(blanks))} to leave blank")
    done, total = 0, sum(step.values.size for step in steps) * (2 if blanks and solution else 1)

    def on_cells(count: int) -> None:
        nonlocal done
        done += count
        on_progress(done, total)

    title = "Multi-head attention" if example.context is None else "Multi-head cross-attention"
    lines = [_describe(example), "Change any yellow cell, and everything below it follows."]
    content = io.BytesIO()
    book = xlsxwriter.Workbook(content, {"in_memory": True, "default_format_properties": _FONT})
    book.set_properties({"title": title, "author": "Headwise"})
    sheet = Sheet(book, "Attention", steps, on_cells)
    if not solution:
        task = "Fill in the empty boxes. The steps after them follow from your answers."
        sheet.write(title, [lines[0], task], blanks, has_solution=False)
    elif blanks:
        task = f"Fill in the empty boxes. A number or formula within {TOLERANCE} turns green."
        sheet.write(title, [*lines, task], blanks)
        hint = "It follows the yellow cells of the first sheet."
        Sheet(book, "Solution", steps, on_cells).write("Solution", [lines[0], hint], constants_from="Attention")
    else:
        sheet.write(title, [*lines, "Click any other number to see the formula that makes it."])
    book.close()
    with atomic_path(path) as draft:
        draft.write_bytes(content.getbuffer())
