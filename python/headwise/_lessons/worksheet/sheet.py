"""Lays the steps out on a sheet, and styles them."""

import colorsys
import functools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from xlsxwriter.utility import xl_range_abs

from .steps import FIRST_COLUMN, HIDDEN, SENTENCE_ROWS, Step

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
_HEAD_COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#56B4E9", "#E69F00")
_INK, _GREY, _RULE = "#1F2937", "#5B6472", "#C9CED6"
_PLAIN = {"font_color": _INK, "valign": "vcenter"}
_EDITABLE = {"bg_color": "#FFF8D6", "font_color": "#0000CC"}
_TEXT_WIDTH, _ROW_POINTS = 58, 14
_NUMBER_WIDTH = 12
#: In points: what Letter paper leaves inside the margins (A4 holds more rows), and a character's width.
_PORTRAIT, _LANDSCAPE, _CHARACTER_POINTS = (540, 713), (770, 516), 5.25
_MOST_LABEL_CHARACTERS = 255
TOLERANCE = 0.01


def _head_colour(head: int, strength: float = 1) -> str:
    """A strength under 1 mixes it with white."""
    if head < len(_HEAD_COLOURS):
        channels: Collection[float] = bytes.fromhex(_HEAD_COLOURS[head][1:])
    else:
        channels = [255 * channel for channel in colorsys.hsv_to_rgb(head * 0.382 % 1, 0.7, 0.7)]
    return "#" + bytes(round(255 - (255 - channel) * strength) for channel in channels).hex().upper()


def _number_format(step: Step, are_constants_whole: bool) -> str:
    if np.abs(step.values[np.isfinite(step.values)]).max(initial=0) >= 1e6:
        return "0.00E+00"
    # General still shows the decimals that an edit brings.
    return "General" if are_constants_whole and step.kind in ("input", "q", "k", "v", "scores") else "0.000"


class Sheet:
    def __init__(self, book: Any, name: str, steps: list[Step], on_cells: Callable[[int], None]) -> None:
        self._book, self._steps, self._on_cells = book, steps, on_cells
        self._sheet = book.add_worksheet(name)
        self._format = functools.cache(lambda **style: book.add_format(_PLAIN | style))
        #: Without a solution: the rows, from 1, that stay empty until someone has answered.
        self._awaited: set[int] = set()
        self._columns = max(len(step.columns) for step in steps)
        has_rotation = any(step.kind == "rotation" for step in steps)
        self._is_whole = not has_rotation and all((x.values % 1 == 0).all() for x in steps if x.formula is None)

    def _text(self, row: int, column: int, text: str, **style: Any) -> None:
        """It stays text, even if someone edits the cell."""
        text = re.sub("[\0-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text.replace("\n", "↵"))[:_MOST_LABEL_CHARACTERS]
        text = "␣" * len(text) if text.isspace() else text
        cell_format = self._format(quote_prefix=True, **style)
        if text.startswith("<r>"):  # XlsxWriter would take it for markup of its own.
            self._sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], cell_format)
        else:
            self._sheet.write_string(row, column, text, cell_format)

    def write(
        self,
        title: str,
        lines: list[str],
        blanks: Collection[str] = (),
        constants_from: str = "",
        has_solution: bool = True,
    ) -> None:
        """`blanks` are the kinds of step to leave empty. `constants_from` is the sheet whose constants this repeats."""
        self._text(0, 0, title, bold=True, font_size=16)
        self._sheet.set_row(0, 22)
        for row, line in enumerate(lines, 1):
            self._text(row, 0, line, font_color=_GREY)
        is_marked = bool(blanks) and has_solution
        for number, step in enumerate(self._steps, 1):
            self._write_words(number, step)
            self._write_numbers(step, is_marked, step.kind in blanks, constants_from)
            if step.kind in blanks and has_solution:
                self._mark_answers(step)
            elif step.kind in blanks:
                self._await(step)
            elif step.kind == "weights":
                self._shade(step)
            if step.name and not constants_from:
                self._book.define_name(step.name, f"={self._sheet.name}!{xl_range_abs(*self._area(step))}")
        self._set_up_page(title, is_marked)

    def _area(self, step: Step) -> tuple[int, int, int, int]:
        return step.top, FIRST_COLUMN, step.top + len(step.rows) - 1, FIRST_COLUMN + len(step.columns) - 1

    def _write_words(self, number: int, step: Step) -> None:
        band = {"bg_color": "#E5E7EB" if step.head is None else _head_colour(step.head, 0.3)}
        self._text(step.top - 2, 0, f"{number}. {step.title}", bold=True, **band)
        for column in range(1, FIRST_COLUMN + self._columns):
            self._sheet.write_blank(step.top - 2, column, None, self._format(**band))
        self._text(step.top - 2, 1, f"{len(step.rows)} × {len(step.columns)}", align="right", indent=1, **band)
        self._text(step.top - 1, 0, step.equation, italic=True, indent=1)
        sentence = self._format(font_color=_GREY, text_wrap=True, align="left", valign="top", indent=1)
        self._sheet.merge_range(step.top, 0, step.top + SENTENCE_ROWS - 1, 0, step.sentence, sentence)
        for row, label in enumerate(step.rows, step.top):
            self._text(row, 1, label, font_color=_GREY, align="right", indent=1)
        for column, label in enumerate(step.columns):
            tint = {"bg_color": _head_colour(step.column_heads[column], 0.3)} if step.column_heads else {}
            self._text(
                step.top - 1, FIRST_COLUMN + column, label, font_color=_GREY, align="center", shrink=True, **tint
            )

    def _write_numbers(self, step: Step, is_marked: bool, is_blank: bool, constants_from: str) -> None:
        style: dict[str, Any] = {"num_format": _number_format(step, self._is_whole), "align": "center"}
        style |= {"border": 1, "border_color": _INK if is_blank else _RULE}
        is_editable = step.formula is None and not constants_from
        formats = [self._format(**style, **(_EDITABLE if is_editable else {}))] * len(step.columns)
        if step.formula is not None and not is_blank:
            heads = step.column_heads or ([] if step.head is None else [step.head] * len(step.columns))
            formats = [self._format(**style, bg_color=_head_colour(head, 0.08)) for head in heads] or formats
        waits = False
        # A spreadsheet has no subnormal numbers.
        for row, values in enumerate(np.where(np.abs(step.values) < 1e-307, 0, step.values).tolist()):
            for column, number in enumerate(values):
                at, cell = (step.top + row, FIRST_COLUMN + column), step.cell(row, column)
                value = number if math.isfinite(number) else HIDDEN
                if is_editable:
                    self._sheet.write_number(*at, value, formats[column])
                elif step.formula is None:
                    self._sheet.write_formula(*at, f"={constants_from}!{cell}", formats[column], value)
                elif is_blank and value != HIDDEN:
                    self._sheet.write_blank(*at, None, formats[column])
                    if is_marked:
                        self._sheet.write_formula(at[0], at[1] + self._columns + 1, f"=Solution!{cell}", None, value)
                else:
                    formula = step.formula(row, column)
                    if is_marked:  # A given step stays right, whatever has been filled in above it.
                        formula = re.sub(r"(?<![:$\w])(\$?[A-Z]+\$?\d+)", r"Solution!\1", formula)
                    elif missing := self._awaited_by(formula):
                        formula, value = f'IF({"+".join(f"COUNTBLANK({x})" for x in missing)}>0,"",{formula})', ""
                        waits = True
                    self._sheet.write_formula(*at, f"={formula}", formats[column], value)
            self._on_cells(len(values))
        if waits:
            self._await(step)

    def _await(self, step: Step) -> None:
        self._awaited.update(range(step.top + 1, step.top + 1 + len(step.rows)))

    def _awaited_by(self, formula: str) -> list[str]:
        """The cells and ranges that a formula reads, and that stay empty until someone has answered."""
        ranges = re.findall(r"(?<![:$\w])(\$?[A-Z]+\$?(\d+)(?::[$\w]+)?)", formula) if self._awaited else []
        return list(dict.fromkeys(cells for cells, row in ranges if int(row) in self._awaited))

    def _shade(self, step: Step) -> None:
        scale = {"type": "2_color_scale", "min_type": "num", "max_type": "num", "min_value": 0, "min_color": "#FFFFFF"}
        top = 1 if len(step.columns) <= 8 else float(step.values.max()) or 1
        scale |= {"max_value": top, "max_color": _head_colour(step.head or 0, 0.75)}
        self._sheet.conditional_format(*self._area(step), scale)

    def _mark_answers(self, step: Step) -> None:
        """Answers are compared with hidden columns, since not every program lets a rule read another sheet."""
        answer, right = step.cell(0, 0), step.cell(0, self._columns + 1)
        rules = {
            f"=IF(ISNUMBER({answer}),ABS({answer}-{right})<={TOLERANCE},FALSE)": {"bg_color": "#A6E3B0", "bold": True},
            f'=AND({answer}<>"",{answer}<>"{HIDDEN}")': {"bg_color": "#FBD5D5", "font_strikeout": True},
        }
        for criteria, style in rules.items():
            rule = {"type": "formula", "criteria": criteria, "stop_if_true": True}
            self._sheet.conditional_format(*self._area(step), rule | {"format": self._book.add_format(style)})

    def _set_up_page(self, title: str, has_answers: bool) -> None:
        sheet, last = self._sheet, FIRST_COLUMN + self._columns - 1
        label_width = min(max(8, *(len(label) for step in self._steps for label in step.rows)) + 3, 24)
        sheet.set_default_row(_ROW_POINTS)
        sheet.set_column(0, 0, _TEXT_WIDTH)
        sheet.set_column(1, 1, label_width)
        sheet.set_column(FIRST_COLUMN, last, _NUMBER_WIDTH)
        if has_answers:
            sheet.set_column(last + 2, last + 1 + self._columns, None, None, {"hidden": True})
        sheet.hide_gridlines(2)
        sheet.set_zoom(120)
        sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})  # Labels such as 1 and 2.

        width = (_TEXT_WIDTH + label_width + _NUMBER_WIDTH * self._columns) * _CHARACTER_POINTS
        page_width, page_height = _PORTRAIT
        if self._columns > 8:
            sheet.set_landscape()
            page_width, page_height = _LANDSCAPE
        # Under half size, more pages are easier to read than smaller print.
        pages = math.ceil(width / page_width / 2)
        scale = min(pages * page_width / width, 1)
        sheet.fit_to_pages(pages, 0)
        sheet.set_margins(0.5, 0.5, 0.4, 0.7)
        sheet.set_footer(f"&C{title}, page &P of &N")
        sheet.print_area(0, 0, self._steps[-1].bottom, last)
        sheet.set_h_pagebreaks(self._page_breaks(int(page_height / scale / _ROW_POINTS)))

    def _page_breaks(self, rows: int) -> list[int]:
        """Each head begins a page, and no step is cut that would fit on one."""
        breaks = [0]
        for step in self._steps[1:]:
            if step.kind == "scores" or step.bottom - breaks[-1] >= rows:
                breaks.append(step.top - 2)
        return breaks[1:]
