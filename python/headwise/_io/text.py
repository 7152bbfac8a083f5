"""Users' text. An encoding is never guessed, since bytes that are not Unicode are valid in many of them."""

import codecs
import math
import re
import unicodedata
from pathlib import Path

#: The library tries the last two only on a file that has their byte order mark.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_NAME_IT = (
    "Save it as UTF-8, or name its encoding with --encoding (encoding= in Python): "
    "cp1252 for Western Excel's CSV, cp1251 for Russian Excel's"
)
#: What divides words, as the inside of a class in a regular expression. It is `is_space` of vocabulary.cpp.
SPACES = r"\u0000-\u0020\u007f-\u00a0\u2000-\u200b\u2028-\u202f\u3000\ufeff"
#: A piece ends before a space, a Latin letter or an ideograph, since those never combine with what is before them.
_PIECE_LENGTH = 1 << 18
_PIECE = re.compile(rf".{{1,{_PIECE_LENGTH}}}[^ -\u02ff\u4e00-\u9fff]*", re.DOTALL)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _normalized_piece(text: str) -> str:
    return unicodedata.normalize("NFC", _with_line_feeds(text))


def normalized(text: str) -> str:
    """An accented letter has several spellings in Unicode, and so has a line's end."""
    if len(text) <= _PIECE_LENGTH:
        return _normalized_piece(text)
    # Python looks for Ctrl-C only between its library's calls.
    return "".join(_normalized_piece(piece[0]) for piece in _PIECE.finditer(text))


def check_encoding(encoding: str | None) -> None:
    if not isinstance(encoding, str | None):
        raise TypeError(f"encoding is {encoding!r}; expected a name")
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}; expected a name such as cp1252, cp1251 or shift_jis") from None


def _first_fault(data: bytes, encoding: str) -> str:
    """For a message: where `data` stops being text in this encoding."""
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        before = normalized(error.object[: error.start].decode(encoding, "replace"))
        return f"line {before.count(chr(10)) + 1} has the byte {error.object[error.start]:#04x}"
    return "its byte order mark does not fit the rest"


def read_text(path: Path, encoding: str | None = None, *, composes: bool = True) -> str:
    """Without `encoding` the file must be UTF-8, or have a byte order mark.

    Without `composes` only the lines' ends are normalized, for a format whose escapes an accent must not join.
    """
    from charset_normalizer import from_bytes

    check_encoding(encoding)
    data = path.read_bytes()
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        raise ValueError(f"{path} is a Parquet file, which Headwise does not read; save it as CSV or JSON Lines")
    if encoding is None:
        reading = from_bytes(data, cp_isolation=_UNICODE, threshold=math.inf, preemptive_behaviour=False).best()
        if reading is None:
            raise ValueError(f"{path} is not text in UTF-8: {_first_fault(data, 'utf-8')}. {_NAME_IT}")
        text, used = str(reading), reading.encoding
    else:
        if data.startswith(codecs.BOM_UTF8) and not codecs.lookup(encoding).name.startswith("utf-8"):
            raise ValueError(f"{path} begins with the mark of UTF-8, so it is not {encoding}; leave out --encoding")
        try:
            text, used = data.decode(encoding), encoding
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not text in {encoding}: {_first_fault(data, encoding)}") from None
    text = (normalized if composes else _with_line_feeds)(text.removeprefix("\ufeff").rstrip("\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        if data.startswith(codecs.BOM_UTF8) or codecs.lookup(used).name.startswith(("utf-16", "utf-32")):
            raise ValueError(f"{path} is not text: line {line} has a zero character (U+0000). Save it without those")
        raise ValueError(
            f"{path} is not text in {encoding or 'UTF-8'}: line {line} has a zero byte. Save it as UTF-8 without "
            "those or, if it is UTF-16 with no byte order mark, give --encoding utf-16-le or utf-16-be"
        )
    return text
