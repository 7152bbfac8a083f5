"""Text in and text out: translators, taggers, and data as lists, frames and JSON Lines."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from networks import network

import headwise
from headwise._models.data import Reader

CLASSIFIER = network("Embedding(30, 8, true) GlobalAveragePooling1D() Output(2)", "(None,)")
TAGGER = network("Embedding(30, 16, true) TransformerEncoder(2, 8, 0) Output(4)", "(4,)", "optimizer: Adam(0.05)")
TRANSLATOR = network(
    "Embedding(30, 16, true) PositionalEncoding() TransformerEncoder(2, 16, 0) TransformerDecoder(2, 16, 0) Output(30)",
    "(None,)",
    "optimizer: Adam(0.02)",
)
TEXTS, LABELS = ["Good, très good", "bad day", "so so"], ["pos", "neg", "pos"]
WORDS = [["Anna", "left", "the", "U.S.", ",", "#"], ['"', "Bob's"]]
TAGS = [["B-PER", "O", "O", "B-LOC", "O", "O"], ["O", "B-PER"]]
PAIRS = [list(zip(*sentence, strict=True)) for sentence in zip(WORDS, TAGS, strict=True)]


def write(name, content):
    if isinstance(content, str):
        Path(name).write_text(content, encoding="utf-8")
    else:
        with Path(name).open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows(content)
    return name


def predictions(name="out.csv"):
    with Path(name).open(newline="", encoding="utf-8-sig") as stream:
        return [row[0] for row in csv.reader(stream)][1:]


def trained(source, *data, epochs=2, **options):
    model = headwise.Model(source)
    model.train(*data, epochs=epochs, **options)
    return model


def lines(line, between="\n"):
    """A line for each word."""
    return between.join(
        "".join(line.format(word=word, tag=tag, at=at, sentence=number) + "\n" for at, (word, tag) in enumerate(own, 1))
        for number, own in enumerate(PAIRS)
    )


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_strings_in_memory_and_json_lines_give_what_a_csv_gives():
    expected = trained(CLASSIFIER, write("d.csv", [("text", "label"), *zip(TEXTS, LABELS, strict=True)]))
    records = [{"id": 7, "label": label, "text": text} for text, label in zip(TEXTS, LABELS, strict=True)]
    write("d.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    decomposed = [f" {text.replace('è', 'e' + chr(0x300))}" for text in TEXTS]
    pairs = [(TEXTS, LABELS), (np.array(decomposed), tuple(LABELS)), (TEXTS, np.array([1, 0, 1]))]
    for data in [*pairs, ("d.jsonl",), (records,), ({"text": TEXTS, "label": LABELS},)]:
        model = trained(CLASSIFIER, *data)
        assert model.history == expected.history
        assert model.evaluate(*data) == expected.evaluate("d.csv")
        assert (model.predict(data[0]) == expected.predict(TEXTS)).all()
    assert expected.evaluate({"y": LABELS, "x": TEXTS}) == expected.evaluate("d.csv")
    assert (expected.predict(("so so", "bad day")) == expected.predict("d.csv")[:0:-1]).all()
    assert [len(expected.predict(texts)) for texts in (["", "text", None, "# a", ""], [""])] == [5, 1]
    one_hot = trained(CLASSIFIER[:-1] + 'loss: "categorical_crossentropy" }', TEXTS, np.eye(2)[[1, 0, 1]])
    np.testing.assert_allclose(one_hot.predict(TEXTS), expected.predict(TEXTS), atol=1e-6)


def test_rows_that_are_no_texts_get_no_prediction(cli):
    model = trained(CLASSIFIER, write("d.csv", "text,label\ngood day,True\nbad day,False\n"), checkpoint="m")
    assert model.classes == trained(CLASSIFIER, ["good day", "bad day"], np.array([True, False])).classes
    good, blank, bad = model.predict(["good day", "", "bad day"])
    write("joined.csv", "text,label\ngood day,True\nText,label\n,\nbad day,False\n")
    columns = {"text": ["good day", "text", "", "bad day"], "label": ["True", "label", "", "False"]}
    fenced = write("fenced.csv", "```csv\ntext\ngood day\ntext\n\nbad day\n```\n\n")
    for data in ("joined.csv", columns, fenced):
        np.testing.assert_allclose(model.predict(data), [good, [np.nan] * 2, blank, bad], atol=1e-6)
    cli("run", "m", "--data", "joined.csv", "-o", "out.csv")
    assert Path("out.csv").read_text().splitlines()[2] == ",,3,Text,label"
    with pytest.raises(ValueError, match="line 3: it has no key 'text'"):
        model.predict(write("d.jsonl", '{"text": "a"}\n{"text": null}\n{}'))


@pytest.mark.parametrize(
    ("words", "tags", "message"),
    [
        (["a b", "c d"], ["O O", "O"], "2 words and 1 tag$"),
        (["a b", "c d"], ["O", "O"], "2 words and 1 tag; for one label a text"),
        (["a", float("nan")], ["O", "O"], "0 words and 1 tag; if pandas took"),
    ],
)
def test_a_tagger_advises_only_what_fits(words, tags, message):
    with pytest.raises(ValueError, match=message):
        trained(TAGGER, words, tags)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((TEXTS, LABELS[:2]), "y has 2 rows, but x has 3"),
        ((TEXTS, ["pos", None, "neg"]), "the data, index 1: the label is missing"),
        ((["a b", b"c"], LABELS[:2]), "index 1: it has bytes"),
        (TEXTS, "no label"),
        ('{"text": "a b", "label": 1}\n\n{"text": "c', r"d\.jsonl, line 3: it is not JSON"),
        ('{"text": "a b", "label": 1}\n{"text": "c d"}', "line 2: the label is missing"),
        ('{"text": "a b", "label": 1}\n{"txt": "c d", "label": 0}', r"d\.jsonl, line 2: it has no key 'text'"),
        ([{"label": 1}, {"text": "a b", "label": 0}], "index 0: it has no key 'text'"),
        ('[{"text": "a b", "label": 1}]', "line 1: it is not an object"),
        ('{"text": "a \\ud800", "label": 1}', "line 1: it has half of a surrogate pair"),
        pytest.param('{"text": ' + "[" * 10**5, "line 1: it is nested too deep", id="deep"),
        ("\n", "is empty"),
    ],
)
def test_bad_records_are_named(data, message):
    with pytest.raises(ValueError, match=message):
        trained(CLASSIFIER, write("d.jsonl", data) if isinstance(data, str) else data)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", [("words", "tags"), *zip(map(" ".join, WORDS), map(" ".join, TAGS), strict=True)]),
        ("d.csv", [("id", "tokens", "pos_tags", "ner_tags"), *zip("01", WORDS, WORDS, TAGS, strict=True)]),
        ("d.csv", [("tokens", "tags"), *zip(map(np.array, WORDS), ("[1 2 2 0 2 2]", "[2, 1]"), strict=True)]),
        (
            "d.csv",
            [("Sentence #", "Word", "Tag"), *((f"s{n}" * (not i), *x) for n in (0, 1) for i, x in enumerate(PAIRS[n]))],
        ),
        ("d.csv", [("word", "tag"), *PAIRS[0], (), *PAIRS[1]]),
        ("d.jsonl", "\n".join(json.dumps({"tokens": x, "ner_tags": y}) for x, y in zip(WORDS, TAGS, strict=True))),
        ("d.txt", "-DOCSTART- -X- O\n\n" + lines("{word} NN  {tag} ", "\n \n")),
        ("d.tsv", "word\ttag\n" + lines("{word}\t{tag}")),
        ("d.tsv", lines('"{word}"\t"{tag}"').replace('"""', '""""')),
        ("d.iob2", "# text = a b\n" + lines("{at}\t{word}\t{tag}", "\n# next\n")),
        ("d.conllu", lines("{at}\t{word}\t_\t{tag}" + "\t_" * 6, "\n# sent_id = 2\n1-2\tx" + "\t_" * 8 + "\n")),
    ],
)
def test_a_tagger_reads_words_and_tags_as_people_save_them(name, content):
    model = headwise.Model(TAGGER)
    arrays = Reader(model._core, True).read(write(name, content))
    tokens = model._core.language()["source"]["tokens"]
    pieces = [WORDS[0][:4], WORDS[0][4:], WORDS[1]]
    assert [[tokens[each] for each in row if each] for row in arrays["x"].tolist()] == pieces
    assert arrays["y"].tolist() == [[1, 2, 2, 0], [2, 2, 0, 0], [2, 1, 0, 0]]


@pytest.mark.parametrize(
    "source",
    [
        TAGGER,
        TAGGER.replace("TransformerEncoder(2, 8, 0)", ""),
        TAGGER.replace("8, 0)", "8, 0, batch_first=false)")[:-1] + 'loss: "categorical_crossentropy" }',
    ],
)
def test_a_tagger_tags_every_word(cli, source):
    model = trained(source, write("d.conll", lines("{word} {tag}")), epochs=30, checkpoint="m")
    assert model.history == trained(source, WORDS, TAGS, epochs=30).history
    assert "accuracy 100.00%" in cli("run", "m", "--data", "d.conll", "-o", "out.csv").out
    assert predictions() == TAGS[0] + TAGS[1]
    cli("run", "m", "--data", write("new.txt", lines("{word}")), "-o", "out.csv")
    assert predictions() == TAGS[0] + TAGS[1]
    cli(
        "run",
        "m",
        "--data",
        write("new.csv", [["text"], [" ".join(WORDS[0])], [], [" ".join(WORDS[1])]]),
        "-o",
        "out.csv",
    )
    assert predictions() == [" ".join(TAGS[0]), "", " ".join(TAGS[1])]
    assert cli("run", "m", "--text", " ".join(WORDS[0])).out.split() == TAGS[0]


@pytest.mark.parametrize(
    ("source", "name", "content", "message"),
    [
        (TAGGER, "d.csv", "words,tags\na b,O O\na b c,O O\n", r"d\.csv, row 3: it has 3 words and 2 tags"),
        (TAGGER, "d.csv", "tags\nO O\n", "no column but the tags"),
        (TAGGER, "d.csv", "words,tags\n,O O\n,O\n", "row 2: it has 0 words and 2 tags"),
        (TAGGER, "d.csv", "word,tag\na,O\nb,O\n", "nothing shows where a sentence ends"),
        (TAGGER, "d.conll", "a O\nb O\n\nc\n", r"d\.conll, line 4: it has 1 field and the other lines have 2"),
        (TAGGER, "d.conll", "a O\nb P\nc Q\n\nd R\ne S\n", "line 6: 'S' is the rarest of 5 labels"),
        (TAGGER.replace(", true", ""), "d.conll", "a O\nb O\n", "set mask_zero=true"),
    ],
)
def test_bad_tags_are_named_and_teach_the_model_nothing(source, name, content, message):
    model = headwise.Model(source)
    language = model._core.language()
    with pytest.raises(ValueError, match=message):
        model.train(write(name, content))
    assert model._core.language() == language


def test_a_translator_translates_a_file(cli):
    sources, targets = ["good day", "well, good night"], ["guten Tag!", "=gute Nacht, du"]
    write("d.csv", [("english", "german"), *zip(sources, targets, strict=True)])
    model = trained(TRANSLATOR, "d.csv", epochs=60, checkpoint="m")
    assert model.history == trained(TRANSLATOR, sources, targets, epochs=60).history
    written = ["guten Tag!", "'= gute Nacht, du"]
    for content in (
        "english\ngood day\nwell, good night\n",
        "good day\nwell, good night\n",
        'topic,english\nday,good day\nnight,"well, good night"\n',
    ):
        assert "match" not in cli("run", "m", "--data", write("new.csv", content), "-o", "out.csv").out
        assert predictions() == written
    write("new.csv", [("german", "english"), (targets[1], sources[1]), ("", ""), ("", sources[0]), ("Tag", sources[0])])
    assert "1 of 2 translations match" in cli("run", "m", "--data", "new.csv", "-o", "out.csv").out
    assert predictions() == [written[1], "", written[0], written[0]]
    cli("run", "m", "--data", "new.csv", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), model.predict("new.csv"))
    assert np.isnan(np.load("out.npy")).any(axis=(1, 2)).tolist() == [False, True, True, False]
    assert model.predict(["", "good day", ""]).tolist() == ["", "guten Tag!", ""]
    assert "2 translations reached the most" in cli("run", "m", "--data", "d.csv", "--max-tokens", 1).err
    assert "cannot hold" in cli("run", "m", "--data", write("one.csv", "good day\n"), "-o", "o.npy", status=2).err
    with pytest.raises(ValueError, match="row 4: the target is missing"):
        model.train("new.csv")


@pytest.mark.parametrize(
    "layers",
    [
        "Embedding(30, 16, true) PositionalEncoding() TransformerEncoder(2, 16) TransformerDecoder(2, 16) * 2",
        "Embedding(30, 16) TransformerEncoder(2, 16) Embedding(30, 16) PositionalEncoding() TransformerDecoder(2, 16) "
        "Residual { MultiHeadAttention(4, 6, 3, causal=true, rope=true, num_kv_heads=2, window=5) }",
    ],
)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_batches_generate_what_single_texts_do(layers, temperature):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list("abcdefghijklmnopqrstuvwx"), n)) for n in random.integers(1, 12, 70)]
    model = trained(network(f"{layers} Output(30)", "(None,)"), texts, texts, epochs=1)
    model.set_weights({name: random.normal(0, 0.4, x.shape) for name, x in model.get_weights().items() if x.ndim > 1})
    alone = [model.generate(text, max_tokens=50, temperature=temperature, seed=3) for text in texts]
    assert len(set(alone)) > 3 and max(len(text.split()) for text in alone) > 32
    assert Reader(model._core, False).open(texts).translate(50, temperature, 3).texts == alone


def test_attention_layers_are_named_as_in_the_summary(cli):
    source = TRANSLATOR.replace("Encoder(2, 16, 0)", "Encoder(2, 16, 0, num_layers=2)")
    model = trained(source, write("d.csv", "source,target\na b,c d\n"), checkpoint="m")
    names = ["transformer_encoder_1.block_1", "transformer_encoder_1.block_2"]
    names += ["transformer_decoder_1.self_attention", "transformer_decoder_1.cross_attention"]
    printed = cli("prune", "m", "--data", "d.csv", "--keep", 5, "-o", "small").out
    assert [line.split()[0] for line in printed.splitlines()[:4]] == names
    assert "keeps 1 of 2 heads: head " in printed and "keeps 2 of 2 heads: heads 0, 1" in printed
    with headwise.capture(model) as recorded:
        model.predict("d.csv")
    assert list(recorded.layers) == names
