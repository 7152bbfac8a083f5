"""Users' text."""

import logging
import math
import unicodedata
from pathlib import Path

_log = logging.getLogger("headwise")
#: The first that fits counts. The last is Excel's plain "CSV" in western Europe and the Americas.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def normalized(text: str) -> str:
    """An accented letter has several spellings in Unicode, and so has a line's end."""
    return unicodedata.normalize("NFC", text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"))


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    reading = min(readings, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if reading is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    text = normalized(str(reading).rstrip("\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path} is not text in UTF-8: line {line} has a zero byte. Save it as UTF-8 without those")
    if reading.encoding == "cp1252":
        _log.warning("%s is not UTF-8, and was read as Windows-1252; save it as UTF-8 if that is wrong", path)
    return text
