"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections import Counter
from pathlib import Path

from ..._io.cells import cell_text
from ..._io.tables import Row, Table, tidy
from ..._io.text import read_text
from .header import TAG_NAMES, WORD_NAMES, column_name, first_named
from .labels import are_labels
from .spec import DataSpec

_SUFFIXES = (".conll", ".conllu", ".conll03", ".conllx", ".iob", ".iob2", ".bio")
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
#: CoNLL-U's lines for a contraction, whose words follow, and for a word that is only implied.
_NO_WORD = re.compile(r"\d+[-.]\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")+"')
_SAMPLE_LINES = 1000


def is_named_conll(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _unquoted(field: str) -> str:
    """A spreadsheet quotes some cells. A quotation mark alone is a word."""
    return field[1:-1].replace('""', '"') if field.startswith('"') and _QUOTED.fullmatch(field) else field


def _fields(line: str, has_tabs: bool) -> list[str]:
    if has_tabs and "\t" in line:
        return [_unquoted(tidy(field)) for field in line.strip(" \t").split("\t")]
    return [field for field in map(tidy, line.replace("\t", " ").split(" ")) if field]


def _looks_like_conll(lines: list[str], sample: list[str], has_tabs: bool, width: int) -> bool:
    """As opposed to a table, or to a sentence on each line."""

    def most(flags: list[bool], share: float) -> bool:
        return sum(flags) >= share * len(flags)

    rows = [_fields(line, has_tabs) for line in sample]
    has_breaks = "\n\n" in "\n".join(map(tidy, lines[:_SAMPLE_LINES])).strip()
    return (
        (has_breaks or (width > 1 and not has_tabs))
        and most([len(row) == width and not any(" " in field for field in row) for row in rows], 0.8)
        and most([any(map(str.isalpha, line)) for line in sample], 0.5)
        and (has_tabs or most([not re.search(r"\S[,;]\S", line) for line in sample], 0.5))
    )


def _is_comment(line: str, fields: list[str], has_tabs: bool, width: int) -> bool:
    """`#` is also a word."""
    return line.startswith("#") and (len(fields) != width or "=" in fields or (has_tabs and "\t" not in line))


def _sentences(path: Path, lines: list[str], has_tabs: bool, width: int) -> list[Row]:
    """Each row ends with its sentence's number."""
    rows, sentence, is_inside = [], 0, False
    for number, line in enumerate(lines, 1):
        fields = _fields(line, has_tabs)
        if not any(fields) or fields[0] == "-DOCSTART-":
            is_inside = False
        elif not is_inside and _is_comment(line, fields, has_tabs, width):
            continue
        elif len(fields) != width:
            raise ValueError(
                f"{path}, line {number}: it has {len(fields)} field{'s' * (len(fields) != 1)} and the other lines "
                f"have {width}; expected one word and its tags on each line"
            )
        elif not (width == len(_CONLL_U) and _NO_WORD.fullmatch(fields[0])):
            sentence, is_inside = sentence + (not is_inside), True
            rows.append(Row(number, [*fields, str(sentence)]))
    return rows


def _names(rows: list[Row], width: int) -> list[str]:
    """Without a header, the word is first or follows its number, and the tag is last."""
    is_numbered = width > 2 and all(row.cells[0].isdecimal() for row in rows[:_SAMPLE_LINES])
    if is_numbered and width == len(_CONLL_U):
        return _CONLL_U
    names = [f"column_{number}" for number in range(1, width + 1)]
    names[-1], names[is_numbered] = "tag", "word"
    return names


def what_is_taken(table: Table) -> str:
    word, *tags = ((table.header or []).index(name) + 1 for name in table.usual_columns)
    return f"the word is field {word}, and " + (f"the tag is field {tags[0]}" if tags else "there are no tags to score")


def read_conll(path: Path, spec: DataSpec, training: bool, encoding: str | None) -> Table | None:
    """A table with a row for each word, or None if the file is something else."""
    lines = read_text(path, encoding).split("\n")
    sample = [line for line in lines[:_SAMPLE_LINES] if tidy(line) and not line.startswith(("#", "-DOCSTART-"))]
    if not sample:
        return None
    has_tabs = 2 * sum("\t" in line.strip() for line in sample) > len(sample)
    width = Counter(len(_fields(line, has_tabs)) for line in sample).most_common(1)[0][0]
    is_named_so = is_named_conll(path)
    if not is_named_so and not _looks_like_conll(lines, sample, has_tabs, width):
        return None
    # Sentences of one length, each on a line, differ from CoNLL only in that no field is a tag.
    tagged = sum(any(are_labels({field}, spec) for field in _fields(line, has_tabs)[1:]) for line in sample[:50])
    if not (is_named_so or training or has_tabs or width == 1 or 2 * tagged >= len(sample[:50])):
        return None

    rows, columns = _sentences(path, lines, has_tabs, width), range(width)
    names = [column_name(cell) for cell in rows[0].cells[:width]] if rows else []
    if len(rows) > 1 and first_named(WORD_NAMES, names, columns) and first_named(TAG_NAMES, names, columns):
        del rows[0]
    elif rows:
        names = _names(rows, width)
    else:
        raise ValueError(f"{path} has no words")
    (word,), tags = first_named(WORD_NAMES, names, columns), first_named(TAG_NAMES, names, columns)
    for row in rows:
        if " " in row.cells[word] or not row.cells[word].isprintable():
            row.cells[word] = cell_text([row.cells[word]])
    # A file to run on may have other annotations, or none.
    if tags and not training and 2 * sum(are_labels({row.cells[tags[0]]}, spec) for row in rows[:50]) < len(rows[:50]):
        tags = []
    usual = [names[column] for column in (word, *tags)]
    return Table(path, "", rows, header=[*names, "sentence_id"], row_word="line", usual_columns=usual)
