"""Nothing in a user's file is read by a guess, and every row gets a row of predictions."""

import csv
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter
from networks import network

import headwise
from headwise._models.data import Reader

SUMS = network("Dense(1)", "(2,)", "train { epochs: 1 }")
REVIEWS = network(
    "Embedding(20, 4, true) MultiHeadAttention(2, 2, rope=true) GlobalAveragePooling1D() Output(2)",
    "(None,)",
    "train { epochs: 1 }",
)
CAUSAL = network("Embedding(20, 4) TransformerDecoder(2) Output(20)", "(3,)", "train { epochs: 1 }")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(cli, monkeypatch):
    monkeypatch.setattr("headwise._io.plots.plot_history", lambda *_: None)


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def tokens(model):
    return set(model._core.language()["source"]["tokens"][2:])


@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "cp1252"), ("хороший", "cp1251"), ("żółć", "cp1250"), ("映", "shift_jis")]
)
def test_text_that_is_not_unicode_is_refused_until_its_encoding_is_named(word, encoding):
    data, model = write("d.csv", f"text,label\nbad,a\n{word},b\n", encoding), headwise.Model(REVIEWS)
    with pytest.raises(ValueError, match=r"d\.csv is not text in UTF-8: line 3 has the byte .*--encoding.*cp1252"):
        model.train(data)
    model.train(data, validation=data, tokens="words", encoding=encoding)
    assert tokens(model) == {"bad", word}
    same = write("same.csv", f"text,label\nbad,a\n{word},b\n")
    assert model.predict(data, encoding=encoding).tolist() == model.predict(same).tolist()
    assert model.evaluate(data, encoding=encoding) == model.evaluate(same)
    assert model.prune(data, keep=1, encoding=encoding).predict_text(word).shape == (2,)


@pytest.mark.parametrize(
    ("mark", "saved_as", "encoding"),
    [
        *(("\ufeff", name, None) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")),
        ("\ufeff", "utf-8", "UTF8"),
        ("", "utf-16-be", "utf-16-be"),
    ],
)
def test_unicode_is_read_in_each_of_its_forms(mark, saved_as, encoding):
    model = headwise.Model(CAUSAL)
    model.train(write("d.txt", f"{mark}ёжик", saved_as), encoding=encoding)
    assert tokens(model) == set("ёжик")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é\n".encode() * 5000 + b"\x92", None, "line 5001 has the byte 0x92"),
        ("text".encode("utf-16-le"), None, "--encoding utf-16-le"),
        ("text".encode("utf-16")[:-1], None, "is not text in UTF-8"),
        (b"a\nb\x81", "cp1252", "is not text in cp1252: line 2 has the byte 0x81"),
        ("café".encode("utf-8-sig"), "cp1252", "begins with the mark of UTF-8"),
        (b"text", "western", "expected a name such as cp1252"),
        (b"text", "base64", "expected a name such as cp1252"),
    ],
    ids=range(7),
)
def test_a_refusal_of_text_names_its_cause(content, encoding, message):
    Path("d.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        headwise.Model(CAUSAL).train("d.txt", encoding=encoding)


@pytest.mark.parametrize(
    "command",
    [
        "train m --data d.csv -o out",
        "run m --data d.csv",
        "prune m --data d.csv --keep 1 -o out",
        "inspect m --data d.csv --json",
        "inspect m --text-file d.csv --json",
        "worksheet --model m --data d.csv",
        "worksheet --input matrix.csv",
        "worksheet --context matrix.csv",
    ],
)
def test_every_command_that_reads_text_takes_an_encoding(cli, command):
    model = headwise.Model(REVIEWS)
    model.train(write("d.csv", "label,text\na, очень хорошо\nb, очень плохо\n", "cp1251"), encoding="cp1251")
    model.save("m")
    write("matrix.csv", "1,2, кот\n3,4, спит\n", "cp1251")
    assert "--encoding" in cli(*command.split(), status=2).err
    assert "not in the vocabulary" not in cli(*command.split(), "--encoding", "cp1251").err


def test_an_argument_that_is_not_unicode_is_refused():
    with pytest.raises(ValueError, match="not valid Unicode at character 4"):
        headwise.Model(REVIEWS).predict_text(b"caf\xe9".decode(errors="surrogateescape"))


def with_formulas(values, calculation="auto"):
    """The label is a + b, saved with these values."""
    with xlsxwriter.Workbook("d.xlsx") as book:
        book.set_calc_mode(calculation)
        sheet = book.add_worksheet("Sums")
        sheet.write_row(0, 0, ["a", "b", "label"])
        for row, value in enumerate(values, 1):
            sheet.write_row(row, 0, [row - 1, row - 1])
            sheet.write_formula(row, 2, f"=A{row + 1}+B{row + 1}", None, value)
    return "d.xlsx"


def labels(path):
    return Reader(headwise.Model(SUMS)._core, True).read(path)["y"].ravel().tolist()


@pytest.mark.parametrize("calculation", ["auto", "manual"])
def test_formulas_that_were_saved_as_zeros_are_an_error(calculation):
    with pytest.raises(ValueError, match="sheet Sums: the formula in C2 was never calculated"):
        labels(with_formulas([0, 0, 0], calculation))
    assert labels(with_formulas([0, 2, 4], calculation)) == [0, 2, 4]


def test_a_few_saved_values_do_not_vouch_for_the_zeros_beside_them():
    for values, address in (([2, 0, 0], "C3"), ([0, 0, 0, 6], "C2"), ([1, 2, 0, 0], "C4")):
        with pytest.raises(ValueError, match=f"the formula in {address} was never calculated"):
            labels(with_formulas(values))
    assert labels(with_formulas([0, 1, 0, 0, 1])) == [0, 1, 0, 0, 1]


def test_zeros_that_a_spreadsheet_calculated_are_read():
    with zipfile.ZipFile(with_formulas([0])) as written, zipfile.ZipFile("saved.xlsx", "w") as saved:
        for name in written.namelist():
            saved.writestr(name, written.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert labels("saved.xlsx") == [0]


def test_formulas_that_were_saved_with_no_value_are_an_error():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    for row in (["=1+1", "=2+2"], ["=3+3", "=4+4"]):
        sheet.append(row)
    book.save("d.xlsx")
    with pytest.raises(ValueError, match="sheet Data: the formula in A1 was never calculated"):
        headwise.Model(SUMS).predict("d.xlsx")
    with pytest.raises(ValueError, match="never calculated"):
        headwise.write_worksheet("out.xlsx", input="d.xlsx")
    book.create_sheet("Plain").append([1, 2, 3])
    book.save("d.xlsx")
    assert headwise.Model(SUMS).predict("d.xlsx", sheet="Plain").shape == (1, 1)


@pytest.mark.parametrize(
    ("content", "blanks"),
    [
        ("a,b\n1,2\n,\n3,4\n", [1]),
        (",\na,b\n,\n,\n1,2\n3,4\n", [0, 1]),
        ("Title,\n,\na,b\n1,2\n,\n3,4\n,\n", [1]),
        (",\n1,2\n3,4\n", [0]),
        ("a,b\n1,2\na,b\n3,4\n", [1]),
        ("size,age\n1,2\nSize,AGE\n3,4\n", [1]),
    ],
)
def test_a_row_with_no_numbers_gets_nan(cli, content, blanks):
    model = headwise.Model(SUMS)
    model.save("m")
    predicted = model.predict(write("d.csv", content))
    assert np.flatnonzero(np.isnan(predicted)).tolist() == blanks
    assert np.delete(predicted, blanks, 0).tolist() == model.predict([[1, 2], [3, 4]]).tolist()
    cli("run", "m", "--data", "d.csv", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), predicted)
    cli("run", "m", "--data", "d.csv", "-o", "out.csv")
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    np.testing.assert_allclose([float(row["output_0"] or "nan") for row in rows], predicted[:, 0], rtol=1e-6)


def test_blank_rows_follow_a_batch_that_comes_second():
    model = headwise.Model(network("MultiHeadAttention(1, 1, batch_first=false)", "(2, 1)"))
    predicted = model.predict(write("d.csv", "1,2\n,\n3,4\n"))
    assert np.isnan(predicted[..., 0]).tolist() == [[False, True, False]] * 2


def test_a_first_text_with_no_label_is_no_title():
    model = headwise.Model(REVIEWS)
    model.train(write("d.csv", "good food,a\nbad food,b\n"))
    predicted = model.predict(write("new.csv", "good day,\nbad food,b\ngood food,a\n"))
    np.testing.assert_allclose(predicted[0], model.predict_text("good day"), atol=1e-6)
    assert len(predicted) == 3


def test_a_causal_model_predicts_for_each_row_and_is_scored_on_them_joined():
    model = headwise.Model(CAUSAL)
    model.train(write("d.txt", "abc\ncb\nbca"))
    predicted = model.predict(write("d.csv", "text\nabc\n\ncb\nbca\n"))
    assert np.isnan(predicted).all(axis=(1, 2)).tolist() == [False, True, False, False]
    for row, text in ((0, "abc"), (2, "cb"), (3, "bca")):
        np.testing.assert_allclose(predicted[row, : len(text)], model.predict_text(text), atol=1e-6)
    assert model.evaluate("d.csv") == model.evaluate("d.txt")


@pytest.fixture
def reviews():
    model = headwise.Model(REVIEWS)
    model.train(write("d.csv", "text,label\ngood food; nice | place,pos\nbad food,neg\n"))
    return model


def texts_of(model, content, training=False):
    source = Reader(model._core, training).open(write("new.csv", content))
    return source.rows.column(source._layout.roles["x"][0])


@pytest.mark.parametrize(
    ("header", "texts"),
    [
        ("text\n", ["The food was good; the room was bad", "Nice place; bad food"]),
        ("text\n", ["good food", "Nice place; bad food", "bad food", "good"]),
        ("Export\n\nText\n", ["Good food | BBC News", "Bad food | BBC News"]),
        ("text\n", ["It was good, but cold.", "I liked it, and will be back."]),
        ("", ["The food was good", "Nice place, but bad food", "Good, very good"]),
        ("", ["Great", "Nice place; bad food", "bad", "good"]),
        ("", ["Good, very good", "Bad, cold, and late"]),
    ],
)
def test_one_column_of_texts_is_never_split(reviews, header, texts):
    content = header + "\n".join(texts)
    assert texts_of(reviews, content) == texts_of(headwise.Model(CAUSAL), content, training=True) == texts
    np.testing.assert_allclose(reviews.predict("new.csv"), [reviews.predict_text(text) for text in texts], atol=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        "good food, pos\nbad day, neg\n",
        "good food,\nbad day,neg\n",
        "text\ngood food;pos\nbad day;neg\n",
        "Review\nwho, text\nann lee, good food\nbob, bad day\n",
        "17, good food\n18, bad day\n",
        "ann,good food\nbob,bad day\n",
        "sep=;\nann; good food\nbob; bad day\n",
    ],
)
def test_columns_beside_a_text_are_still_columns(reviews, content):
    assert texts_of(reviews, content) == ["good food", "bad day"]


@pytest.mark.parametrize("content", ["Nice place, but bad\nGood, very good\n", "Great\nNice place,but bad\n"])
def test_texts_that_may_be_columns_are_an_error(reviews, content):
    with pytest.raises(ValueError, match="needs quotes"):
        texts_of(reviews, content)


@pytest.mark.parametrize("first", ["I loved it,pos", "great,POS", "good food,pos"])
def test_a_first_row_with_one_of_the_labels_is_no_header(first):
    content = f"{first}\n" + "good food,pos\nbad food,neg\n" * 3
    assert len(texts_of(headwise.Model(REVIEWS), content, training=True)) == 7
    assert len(texts_of(headwise.Model(REVIEWS), f"Satz,Wertung\n{content}", training=True)) == 7


def test_rows_with_no_header_may_have_blank_labels(reviews):
    assert texts_of(reviews, "good,\nbad,\nnice,pos\n") == ["good", "bad", "nice"]
    assert len(texts_of(reviews, "great,pos\n" + "bad,neg\n" * 3)) == 4
    model, x = headwise.Model(SUMS), [[1, 2], [3, 4], [6, 7]]
    for content in ("1,2,\n3,4,5\n6,7,\n", "1,2,\n3,4,5\n6,7,8\n"):
        assert model.predict(write("d.csv", content)).tolist() == model.predict(x).tolist()
    assert model.evaluate("d.csv") == model.evaluate(x[1:], [5, 8])
    with pytest.raises(ValueError, match="row 1: it has 2 cells; expected 3"):
        model.predict(write("d.csv", "1,2\n3,4,5\n6,7,8\n"))


@pytest.mark.parametrize("delimiter", "\t,")
def test_quotes_never_swallow_rows(reviews, delimiter):
    def texts(rows):
        return texts_of(reviews, f"text,label\nbad,neg\n{rows}".replace(",", delimiter))[1:]

    with pytest.raises(ValueError, match="row 3: quotation marks join 3 lines"):
        texts('"good food,pos\nbad food,neg\nso good",pos\n')
    assert texts('"""good food",pos\n"so good""",pos\n') == ['"good food', 'so good"']
    assert texts('"good\nfood",pos\n') == ["good\nfood"]
    assert texts_of(reviews, 'text,label\n"Hi, all\ngood",pos\n') == ["Hi, all\ngood"]
