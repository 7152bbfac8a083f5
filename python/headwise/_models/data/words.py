"""A cell's words or tags: divided by spaces, or in a list as Python, NumPy and JSON print one."""

import ast
import json
import re

from ..._io.cells import cell_text
from ..._io.text import SPACES

_WORD = re.compile(f"[^{SPACES}]+")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_STRINGS = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})[,\s]*)+\]")
_NUMBERS = re.compile(r"\[[\d,\s]*\]")


def _unquoted(string: str) -> str:
    for parse in (json.loads, ast.literal_eval) if "\\" in string else ():
        try:
            return str(parse(string).encode().decode())
        except (ValueError, SyntaxError):
            continue
    return string[1:-1]


def split_words(cell: str) -> list[str]:
    if _STRINGS.fullmatch(cell):
        cell = cell_text([_unquoted(string) for string in _STRING.findall(cell)])
    return _WORD.findall(cell)


def split_tags(cell: str) -> list[str]:
    return re.findall(r"\d+", cell) if _NUMBERS.fullmatch(cell) else split_words(cell)
