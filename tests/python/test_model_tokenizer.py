"""An exported tokenizer, in the `tokenizers` library, against the model's own."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from networks import network
from tokenizers import Tokenizer

import headwise
from headwise._io.text import normalized

DATA = Path(__file__).parents[1] / "data"
CLASSIFIER = network("Embedding(3000, 2, true) GlobalAveragePooling1D() Output(2)", "(None,)")
#: Latin, accents, Greek, Cyrillic, Armenian, Hebrew, Arabic, Devanagari, Thai, Georgian, Jamo, Cherokee, punctuation,
#: circled letters, kana, ideographs, Hangul, ligatures, wide forms, Deseret and emoji.
SCRIPTS = [
    *[(0x0, 0x17F), (0x41, 0x7A), (0x180, 0x24F), (0x2C0, 0x36F), (0x370, 0x3FF), (0x400, 0x52F), (0x531, 0x587)],
    *[(0x5B0, 0x5EA), (0x621, 0x65F), (0x900, 0x97F), (0xE01, 0xE4E), (0x10A0, 0x10FF), (0x1100, 0x11FF)],
    *[(0x13A0, 0x13FD), (0x1E00, 0x1FFF), (0x2000, 0x218F), (0x24B0, 0x24EF), (0x3000, 0x30FF), (0x4E00, 0x4E20)],
    *[(0xAC00, 0xAC20), (0xFB00, 0xFB17), (0xFEFF, 0xFF70), (0x10400, 0x1044F), (0x1F600, 0x1F620)],
]
JOINTS = [*"     '’\u2018“”.,-_\n\r\t\xa0\u2028", "\r\n", "\r\r\n", "''", "'’", "", "<unk>", " <pad> ", " <start> "]


def seeded_texts(count, seed):
    """Words repeat, in any case, so that many are in a vocabulary."""
    draw = random.Random(0)
    scripts = [draw.choice(SCRIPTS) for _ in range(700)]
    words = ["".join(chr(draw.randint(*script)) for _ in range(draw.randint(1, 3))) for script in scripts]
    words += ["İstanbul", "Straße", "don't", "CAFÉ", "cafe\u0301", "so", "\u017fo", "Good", "NOT", "Știință", "µ"]
    draw.seed(seed)

    def word():
        return draw.choice([str, str.upper, str.lower])(draw.choice(draw.choice([words, words[-11:]])))

    return ["a " + "".join(word() + draw.choice(JOINTS) for _ in range(draw.randint(1, 12))) for _ in range(count)]


def exported(model, folder, suffix="tokenizer.json"):
    assert folder / f"m.{suffix}" in model.export(folder / "m.py", to="torch")
    return Tokenizer.from_file(str(folder / f"m.{suffix}"))


def ids_of(model, texts, targets=(), learn=False, unit=None):
    arrays = model._core.encode_texts(*([normalized(x) for x in own] for own in (texts, targets)), learn, unit, False)[
        0
    ]
    return {name: ids.tolist() for name, ids in arrays.items()}


def with_old_case(model):
    language = model._core.language()
    del language["source"]["case"]
    model._core.set_language(json.dumps(language))


@pytest.mark.parametrize(
    ("source", "unit", "change"),
    [
        (CLASSIFIER, "words", None),
        (CLASSIFIER, "words", with_old_case),
        (CLASSIFIER.replace("3000", "300").replace("None", "25"), "characters", None),
        (CLASSIFIER.replace(", true", ""), "characters", with_old_case),
        (network("Embedding(900, 2, true) TransformerEncoder(1) Output(3)", "(None,)"), "spaced_words", None),
        (network("Embedding(900, 2) TransformerDecoder(1) Output(900)", "(None,)"), "words", None),
        (network("Embedding(900, 2) TransformerDecoder(1) Output(900)", "(30,)"), "characters", None),
        *((DATA / f"format_{number}.safetensors", None, None) for number in (1, 2, 3)),
    ],
)
def test_the_library_gives_our_ids(source, unit, change, tmp_path):
    model, texts = headwise.Model(source), seeded_texts(400, seed=2)
    ids_of(model, seeded_texts(400, seed=1), learn=True, unit=unit)
    if change:
        change(model)
    expected = ids_of(model, texts)["x"]
    assert len(np.unique(expected)) > (100 if unit else 3)
    assert [own.ids for own in exported(model, tmp_path).encode_batch(texts)] == expected


@pytest.mark.parametrize("unit", ["words", "characters"])
@pytest.mark.parametrize("second", ["", "Embedding(900, 2, true)"])
def test_a_translator_has_a_tokenizer_for_each_side(unit, second, tmp_path):
    layers = f"Embedding(900, 2, true) TransformerEncoder(1) {second} TransformerDecoder(1) Output(900)"
    model, sources, targets = headwise.Model(network(layers, "(None,)")), seeded_texts(200, 1), seeded_texts(200, 2)
    sentence = "Well (so-so), don't: 一丁!"
    expected = ids_of(model, sources, [*targets[:-20], *[sentence] * 20], learn=True, unit=unit)
    assert [own.ids for own in exported(model, tmp_path).encode_batch(sources)] == expected["x"]
    target = exported(model, tmp_path, "target.tokenizer.json")
    assert [own.ids for own in target.encode_batch([*targets[:-20], *[sentence] * 20])] == expected["target"]
    ids = target.encode(sentence).ids
    assert target.decode([*ids, 0, 3, *ids, 0]) == (sentence if unit != "words" else sentence.replace(": ", ":"))
    if unit == "characters":
        assert target.decode(target.encode("<pad><start>").ids) == "<pad><start>"


def test_the_library_joins_words_as_we_do(tmp_path):
    sentences = ['"Hallo", so "er".', "3,14 or 1,200.5 at 12:30", "May 5, 2020, 7 (a 'b')", "¿a = -5, E-Mail…?"]
    layers = "Embedding(60, 4, true) PositionalEncoding() TransformerEncoder(1) TransformerDecoder(1) Output(60)"
    model = headwise.Model(network(layers, "(None,)"))
    ids_of(model, sentences, ["„ 一 v1 3km \n a", *sentences[1:]], learn=True, unit="words")
    target = exported(model, tmp_path, "target.tokenizer.json")
    assert [target.decode(target.encode(text).ids) for text in sentences] == sentences
    texts = [model.generate("a", max_tokens=60, temperature=100, seed=seed) for seed in range(300)]
    texts = [text for text in texts if 1 not in target.encode(text).ids]  # An apostrophe may have joined a word.
    assert sum(map(len, texts)) > 10_000
    assert [target.decode(target.encode(text).ids) for text in texts] == texts
