"""Columns go by name, and predictions stay beside their rows."""

import csv
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from networks import network

import headwise

PRICES = network("Dense(1)", "(2,)", "optimizer: SGD(0.1) train { epochs: 60, batch_size: 8 }")
REVIEWS = network(
    "Embedding(40, 8, true) GlobalAveragePooling1D() Output(2)", "(None,)", "optimizer: Adam(0.05) train { epochs: 30 }"
)
SIZES = np.random.default_rng(0).normal(size=(32, 2)).round(2).tolist()
TEXTS = [("good food", "pos"), ("never again", "neg"), ("good service", "pos"), ("bad food", "neg")]


def write(name, content):
    Path(name).write_text(content if isinstance(content, str) else lines(content), encoding="utf-8")
    return name


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def prices(header):
    return [header.split(","), *([size, age, round(size + 10 * age, 2)] for size, age in SIZES)]


@pytest.fixture
def train(cli):
    def train(source, data, *options, status=0):
        return cli("train", write("n.neural", source), "--data", data, "-o", "m.safetensors", *options, status=status)

    return train


@pytest.fixture
def predict(cli):
    def predict(content, *options):
        data = content if content.endswith(".xlsx") else write("new.csv", content)
        predict.printed = cli("run", "m.safetensors", "--data", data, "-o", "out.csv", *options)
        return list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))

    return predict


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr("headwise._io.plots.plot_history", lambda *_: None)


def test_columns_are_found_by_name_in_any_order_and_case(train, predict, cli):
    assert "x is size, age; the label is price" in train(PRICES, write("t.csv", prices("size,age,price"))).err
    for content in ("age,size\n1,0\n", " AGE ;note;Price;Size\n1;x;10;0\n", "0,1\n", "Title\n\nid,age,size\n7,1,0\n"):
        assert float(predict(content)[0]["output_0"]) == pytest.approx(10, abs=0.01)
    assert float(predict("years,area\n1,0\n", "--columns", "area,years")[0]["output_0"]) == pytest.approx(10, abs=0.01)
    for content, message in (
        ("years,area\n1,0\n", "none of the columns that the model was trained on: size, age"),
        ("years,area,price\n1,0,10\n", "none of the columns"),
        ("age,area\n1,0\n", "no column size"),
        ("age,size,age\n1,0,2\n", "several columns called age"),
    ):
        assert message in cli("run", "m.safetensors", "--data", write("x.csv", content), "-o", "o.csv", status=2).err


def test_a_column_of_remarks_is_left_out_and_named(train):
    data = write("t.csv", "size,remark,age,price\n1,new roof,2,3\n4,,5,6\n")
    assert "x is size, age; the label is price; not read: remark" in train(PRICES, data, "--epochs", 1).err


def test_validation_and_further_training_follow_the_names(cli):
    swapped = write("swapped.csv", [row[::-1] for row in prices("size,age,price")])
    model = headwise.Model(PRICES)
    assert model.train(write("t.csv", prices("size,age,price")), validation=swapped)[-1]["validation_loss"] < 1e-4
    assert model.train(swapped, epochs=1)[-1]["loss"] < 1e-4


@pytest.mark.parametrize("options", [["--label", "PRICE"], ["--columns", "size,rating,price"]])
def test_the_label_is_stated_and_can_be_named(train, predict, options):
    data = write("t.csv", prices("size,rating,price"))
    assert (
        "x is size, price; the label is rating. --columns and --label change that"
        in train(PRICES, data, "--epochs", 1).err
    )
    assert "x is size, rating; the label is price" in train(PRICES, data, *options).err
    assert float(predict("rating,size\n1,0\n")[0]["output_0"]) == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("size,age,price\nm2,years,EUR\n1,2,3\n", [], "row 2: 'm2' is not a number"),
        (
            "size,age,rooms,price\n1,2,3,4\n",
            [],
            "size, age, rooms, price, and N takes 2 for x, 1 for y; pick them with --columns",
        ),
        ("size,age,rooms,label\n1,2,3,4\n", [], "size, age, rooms, label, and N takes 2 for x"),
        ("size,age,price\n1,2,3\n", ["--columns", "size,price"], "takes 2 for x, 1 for y"),
        (
            "size,age,price\n1,2,3\n",
            ["--label", "cost"],
            "--label names cost, but t.csv has the columns size, age, price",
        ),
        ("size,age,price\n", [], "has a header, but no rows"),
        ("size,age,price\n1,2,3\n4,\0,6", [], "line 3 has a zero byte"),
        ("size,age,price\n1,,3\n", [], "row 2: an empty cell is not a number"),
        ("size,age,price\n1,2,3\n", ["--sheet", "Data"], "is no xlsx workbook"),
    ],
)
def test_a_refusal_names_its_cause(train, content, options, message):
    assert message in train(PRICES, write("t.csv", content), *options, status=2).err


@pytest.mark.parametrize("blank", ['""', "", " "])
def test_a_blank_text_gets_a_prediction_too(train, predict, blank):
    train(REVIEWS, write("t.csv", [("text", "label"), *TEXTS]))
    rows = predict(f"text\ngood food\n{blank}\nnever again\n\n")
    assert list(rows[0]) == ["prediction", "probability", "row", "text"]
    assert [(row["row"], row["text"]) for row in rows] == [("2", "good food"), ("3", ""), ("4", "never again")]
    assert [row["prediction"] for row in rows[::2]] == ["pos", "neg"]
    assert headwise.Model.load("m.safetensors").predict("new.csv").shape == (3, 2)


def test_other_cells_come_through_as_text(train, predict):
    train(REVIEWS, write("t.csv", [("text", "label"), *TEXTS]))
    rows = predict("feedback\ngood food\nnever again\n")
    assert "Row 1 is read as data; if it is a header, give its names to --columns" in predict.printed.err
    assert [row["column_1"] for row in rows] == ["feedback", "good food", "never again"]
    assert len(predict("feedback\ngood food\nnever again\n", "--columns", "feedback")) == 2
    assert [(row["prediction"], row["review_id"]) for row in predict("review_id,text\n17,good food\n")] == [
        ("pos", "17")
    ]
    rows = predict("text,row,label\n=good,é,pos\n,,\nbad,-5,\n")
    assert [list(row.values())[2:] for row in rows] == [
        ["2", "'=good", "é", "pos"],
        ["3", "", "", ""],
        ["4", "bad", "-5", ""],
    ]
    assert "accuracy 100.00%" in predict.printed.out
    assert "rows with no label are not scored, and it has 1" in predict.printed.err


def test_a_blank_row_of_numbers_keeps_its_place(train, predict):
    train(PRICES, write("t.csv", prices("size,age,price")))
    rows = predict("size,age\n0,1\n,\n1,0\n \n,\n")
    assert [(row["row"], row["output_0"] and round(float(row["output_0"]))) for row in rows] == [
        ("2", 10),
        ("3", ""),
        ("4", 1),
    ]


@pytest.mark.parametrize(("source", "rows"), [(REVIEWS, [("text", "label"), *TEXTS]), (PRICES, prices("a,b,c"))])
def test_a_workbook_trains_as_its_csv(train, source, rows):
    def weights(*arguments):
        train(source, *arguments)
        return [x.tolist() for x in headwise.Model.load("m.safetensors").get_weights().values()]

    expected = weights(write("t.csv", rows))
    assert weights(workbook("t.xlsx", Notes=[["Read me"], ["From the shop"]], Data=rows)) == expected
    workbook("two.xlsx", Old=rows[:3], New=[["Title"], [], *rows])
    assert "tables in the sheets Old, New; name one with --sheet" in train(source, "two.xlsx", status=2).err
    assert "no sheet 'Newer'; it has Old, New" in train(source, "two.xlsx", "--sheet", "Newer", status=2).err
    assert weights("two.xlsx", "--sheet", "new") == expected


def test_a_workbooks_numbers_are_never_taken_for_thousands(train, predict):
    train(PRICES, write("t.csv", prices("size,age,price")))
    row = predict(workbook("new.xlsx", Data=[["size", "age"], [1.125, "0,5"]]))[0]
    assert (float(row["output_0"]), row["size"]) == (pytest.approx(6.125, abs=0.01), "1.125")


def test_resuming_refuses_other_data_by_name(train):
    rows = [("text", "label"), *TEXTS]
    train(REVIEWS, write("first.csv", rows), "--epochs", 2)
    before = Path("m.safetensors").read_bytes()
    refusal = train(REVIEWS, write("other.csv", rows[:-1]), "--resume", status=2).err
    assert "cannot resume on other.csv: the run was on other data, first.csv" in refusal
    assert Path("m.safetensors").read_bytes() == before
    assert (
        "epoch 3/3"
        in train(REVIEWS, workbook("same.xlsx", Data=[row[::-1] for row in rows]), "--resume", "--epochs", 3).out
    )


@pytest.mark.parametrize(
    "fault",
    [{"validation": "missing.csv"}, {"validation": {"x": [[99]], "y": [0]}}, {"resume": True, "checkpoint": "/proc/m"}],
)
def test_training_that_fails_to_start_teaches_the_model_nothing(cli, fault):
    model, fresh = headwise.Model(REVIEWS), headwise.Model(REVIEWS)
    with pytest.raises((OSError, ValueError)):
        model.train(write("a.csv", "said,mood\nja,up\nnein,down\n"), columns=["said", "mood"], **fault)
    for each, name in ((model, "tried"), (fresh, "fresh")):
        assert each.train(write("b.csv", [("text", "label"), *TEXTS]))[-1]["accuracy"] == 1
        each.save(name)
    assert Path("tried").read_bytes() == Path("fresh").read_bytes()


@pytest.mark.parametrize("word", ["știință", "άλφα", "λόγος", "việt", "straße", "istanbul", "ґанок", "բարեւ", "ǆem"])
def test_letter_case_is_ignored_in_any_script(cli, word):
    model = headwise.Model(REVIEWS)
    model.train(write("t.csv", f"text,label\n{word} x,a\nother x,b\n"), epochs=1)
    shouted = "İSTANBUL" if word == "istanbul" else word.upper()
    assert model.predict_text(shouted).tolist() == model.predict_text(word).tolist() != model.predict_text("?").tolist()
