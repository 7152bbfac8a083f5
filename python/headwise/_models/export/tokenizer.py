"""A model's vocabularies in the format of the `tokenizers` library. The rules are those of vocabulary.cpp."""

import re
from typing import Any

from ... import _core
from ..._io.text import SPACES

Json = dict[str, Any]

#: Chinese and Japanese, which are written without spaces.
_UNSPACED = "\u2e80-\u9fff\uff01-\uff65\U00020000-\U000323af"
#: The characters that are words of their own: ASCII's but for letters, digits and _, then punctuation and emoji.
_ALONE = (
    r"\u0021-\u002f\u003a-\u0040\u005b-\u005e\u0060\u007b-\u007e\u00a1-\u00bf\u2010-\u2bff"
    + "\U0001f000-\U0001faff"
    + _UNSPACED
)
_IN_WORD = f"[^{SPACES}{_ALONE}]"
_APOSTROPHE = "['\u2018\u2019]"
_START = 2
#: It stands for the end token within the decoder. Unicode keeps this character out of texts.
_END = "\uffff"


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _case_replacements(vocabulary: Json, folding: list[tuple[str, str]]) -> list[Json]:
    """Each is a pass over the text. So a letter is left out if it makes an unknown token, folded or not."""
    alphabet = set().union(*vocabulary["tokens"][2:])
    in_word = re.compile(_IN_WORD).match
    return [
        _replace("String", letter, folded)
        for letter, folded in folding
        if folded in alphabet or len(folded) > 1 or bool(in_word(letter)) != bool(in_word(folded))
    ]


def _normalizers(vocabulary: Json, folding: list[tuple[str, str]]) -> list[Json]:
    steps = [_replace("Regex", r"\r\r\n|\r\n|\r", "\n"), {"type": "NFC"}]
    if vocabulary["unit"] == "words":
        # What follows an apostrophe decides whether it is part of a word, before that is straightened or folded.
        steps.append(_replace("Regex", rf"{_APOSTROPHE}(?![0-9A-Za-z_]|[^\u0000-\u007f])", " ' "))
    if vocabulary["unit"] != "characters":
        steps += [_replace("Regex", _APOSTROPHE, "'"), _replace("Regex", "[\u201c\u201d]", '"')]
    if vocabulary["folds"]:
        steps += [_replace("Regex", f"[{SPACES}]", " "), *_case_replacements(vocabulary, folding)]
    return steps


def _pre_tokenizer(unit: str) -> Json:
    token = {
        "words": rf"{_IN_WORD}+(?:'{_IN_WORD}*)*|[^{SPACES}]|\n",
        "spaced_words": f"[^{SPACES}]+",
        "characters": r"[^\n]|\n",
    }[unit]
    return {"type": "Split", "pattern": {"Regex": token}, "behavior": "Removed", "invert": True}


def _punctuation_spacing() -> list[Json]:
    """Removes the spaces that Detokenizer leaves out. No word has a curly quote, so those mark the closing ones."""
    unwanted_spaces = [
        rf"(?<=[(\[{{\n\-/\"'\u201e\u00a1\u00bf{_UNSPACED}]) ",
        rf" (?=[.,;:!?)\]}}%\n/\u2026\u2019\u201d{_UNSPACED}])",
        "(?<![,:;=]) (?=-)",
        "(?<=[0-9] [.:]) (?=[0-9])",
        "(?<=[0-9] ,)(?<![0-9]{4} ,) (?=[0-9])(?![0-9]{4})",
    ]
    return [
        _replace("Regex", r'["\u201e][^"\u201e\n]*\K"', "\u201d"),
        _replace("Regex", r"'[^'\n]*\K'", "\u2019"),
        _replace("Regex", "|".join(unwanted_spaces), ""),
        _replace("String", "\u201d", '"'),
        _replace("String", "\u2019", "'"),
    ]


def _decoder(unit: str, reserved: list[str]) -> Json:
    """It drops the padding and the start, and stops at the end. Only before `Fuse` does a step see single tokens."""
    padding, _, *markers = reserved
    steps = [_replace("String", token, "") for token in (padding, *markers[:1])]
    steps += [_replace("String", token, _END) for token in markers[1:]]
    if unit != "characters":
        # No word begins with the prefix, so this puts a space between any two.
        steps.append({"type": "WordPiece", "prefix": " ", "cleanup": False})
    steps += [{"type": "Fuse"}, *(_replace("Regex", f"{_END}(?m:.*)", "") for _ in markers[1:])]
    if unit != "characters":
        steps.append(_replace("Regex", r"\A +| (?= |\z)", ""))
    return {"type": "Sequence", "decoders": steps + (_punctuation_spacing() if unit == "words" else [])}


def _begins_with_start(token: str) -> Json:
    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, second],
        "special_tokens": {token: {"id": token, "ids": [_START], "tokens": [token]}},
    }


def _tokenizer(vocabulary: Json, folding: list[tuple[str, str]], lengths: list[int], is_target: bool) -> Json:
    """The reserved tokens are not added tokens, since the library would then find their names in a text."""
    tokens, unit, (least, most) = list(vocabulary["tokens"]), vocabulary["unit"], lengths
    if unit == "spaced_words":
        tokens[:2] = "<pad id>", "<unk id>"  # Any name without a space could be one of the words.
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": most, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": most} if least == most else "BatchLongest",
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": tokens[0],
        },
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(vocabulary, folding)},
        "pre_tokenizer": _pre_tokenizer(unit),
        "post_processor": _begins_with_start(tokens[_START]) if is_target else None,
        "decoder": _decoder(unit, tokens[: 4 if tokens[2:4] == ["<start>", "<end>"] and unit != "spaced_words" else 2]),
        "model": {
            "type": "WordLevel",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "unk_token": tokens[1],
        },
    }


def tokenizers(model: _core.Model) -> dict[str, Json]:
    """By their files' suffixes: one for each input of text."""
    language, lengths = model.language(), model.describe()["text_lengths"]
    if language["source"] is None:
        return {}
    found = {".tokenizer.json": _tokenizer(language["source"], model.case_folding(), lengths[0], is_target=False)}
    if len(lengths) == 2:
        found[".target.tokenizer.json"] = _tokenizer(language["target"], [], lengths[1], is_target=True)
    return found
