import re
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import require_program

import headwise

NETWORK = """network Net {
  input: (None,)
  layers:
    Embedding(12, 12, mask_zero=true)
    MultiHeadAttention(num_heads=4, key_dim=4, value_dim=3, num_kv_heads=2, rope=true, window=3)
    MultiHeadAttention(num_heads=1, causal=true, use_bias=false)
}"""
CASES = {
    "default": {},
    "one": {"tokens": 1, "width": 1},
    "causal": {"text": "to be or not to be", "causal": True, "seed": 3},
    "wide": {"tokens": 11, "width": 30, "heads": 3},
    "grouped": {"tokens": 4, "heads": 6, "kv_heads": 2, "causal": True},
    "cross": {"context": np.ones((5, 7)), "tokens": 2},
    "huge": {"tokens": 5},
    "huge_causal": {"tokens": 5, "causal": True},
    "model": {"model": headwise.Model(NETWORK), "tokens": 5},
    "exercise": {"exercise": "scaled softmax", "causal": True, "tokens": 10},
}


def named(book, name):
    sheet, cells = next(book.defined_names[name].destinations)
    rows = book[sheet][cells.replace("$", "")]
    return rows if isinstance(rows, tuple) else ((rows,),)


def numbers(cells):
    return np.array([[-np.inf if cell.value == "−∞" else cell.value for cell in row] for row in cells], float)


def steps(sheet):
    """The cells of each step, by its title and the shape printed beside it."""
    found = {}
    for title, shape in sheet.iter_rows(max_col=2):
        if match := re.fullmatch(r"\d+\. (.*)", title.value or ""):
            rows, columns = map(int, shape.value.split(" × "))
            found[match[1]] = list(sheet.iter_rows(title.row + 2, title.row + 1 + rows, 3, 2 + columns))
    return found


def expected_steps(book, case):
    given = {name: numbers(named(book, name)) for name in book.defined_names if name != "Output"}
    is_model = "model" in case
    x = given["Input"]
    context = given.get("Context", x)
    heads = 4 if is_model else case.get("heads", 2 - x.shape[1] % 2)
    group = heads // (2 if is_model else case.get("kv_heads", heads))
    q, k, v = (m @ given[f"W_{n}"] + given.get(f"b_{n}", 0) for m, n in ((x, "Q"), (context, "K"), (context, "V")))
    result = {"Queries": q, "Keys": k, "Values": v}
    if is_model:
        turn = np.exp(1j * np.arange(len(x))[:, None, None] / 10000 ** (np.arange(2) / 2))
        pairs = [(m[..., :2] + 1j * m[..., 2:]) * turn for m in (q.reshape(5, -1, 4), k.reshape(5, -1, 4))]
        q, k = (np.concatenate([z.real, z.imag], -1).reshape(5, -1) for z in pairs)
        result |= {"Queries with rotary positions": q, "Keys with rotary positions": k}
    distance = np.arange(len(x))[:, None] - np.arange(len(context))
    visible = abs(distance) < 3 if is_model else (distance >= 0) | (not case.get("causal"))
    joined = []
    for head in range(heads):
        query = np.split(q, heads, 1)[head]
        key, value = (np.split(m, heads // group, 1)[head // group] for m in (k, v))
        own = {"scores": query @ key.T, "scaled scores": query @ key.T / np.sqrt(key.shape[1])}
        logits = np.where(visible, own["scaled scores"], -np.inf)
        own |= {} if visible.all() else {"mask": logits}
        own["softmax, the maximum"] = logits.max(1, keepdims=True)
        own["softmax, the exponentials"] = np.exp(logits - own["softmax, the maximum"])
        own["softmax, the sum"] = own["softmax, the exponentials"].sum(1, keepdims=True)
        own["softmax, the weights"] = headwise.attention_weights(query, key, mask=visible)
        own["weighted sum"] = headwise.attention(query, key, value, mask=visible)
        joined.append(own["weighted sum"])
        result |= {f"Head {head + 1}: {title}": values for title, values in own.items()}
    return result | {
        "Concatenation": np.hstack(joined),
        "Output": np.hstack(joined) @ given["W_O"] + given.get("b_O", 0),
    }


def assert_every_step_is_right(book, case):
    expected = expected_steps(book, case)
    for sheet in book:
        assert not [cell.coordinate for row in sheet.iter_rows() for cell in row if cell.data_type == "e"]
        found = steps(sheet)
        assert {title for title in found if not re.fullmatch(r"Input|Context|\w+ (weights|bias)", title)} == {*expected}
        for title, values in expected.items():
            if found[title][0][0].value is not None:
                np.testing.assert_allclose(numbers(found[title]), values, rtol=1e-9, atol=1e-9, err_msg=title)
            else:
                assert "exercise" in case and sheet.title == "Attention"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    for name, case in CASES.items():
        headwise.write_worksheet(folder / f"{name}.xlsx", **case)
    return folder


def convert(folder, to, paths):
    office = require_program("soffice", "libreoffice")
    command = [office, f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless", "--convert-to", to]
    subprocess.run([*command, "--outdir", folder / "out", *paths], check=True, capture_output=True, timeout=200)
    return folder / "out"


@pytest.fixture(scope="module")
def recalculated(written, tmp_path_factory):
    """With every constant changed. openpyxl drops the stored values, so LibreOffice has to compute them all."""
    folder, generator = tmp_path_factory.mktemp("edited"), np.random.default_rng(0)
    for name in CASES:
        book = openpyxl.load_workbook(written / f"{name}.xlsx")
        for constant in set(book.defined_names) - {"Output"}:
            for cell in (cell for row in named(book, constant) for cell in row):
                cell.value = generator.normal() * (300 if "huge" in name and constant == "Input" else 0.7)
        book.save(folder / f"{name}.xlsx")
    return convert(folder, "xlsx", sorted(folder.glob("*.xlsx")))


@pytest.mark.parametrize("name", CASES)
def test_stored_values_are_right(written, name):
    assert_every_step_is_right(openpyxl.load_workbook(written / f"{name}.xlsx", data_only=True), CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_libreoffice_recalculates_every_step(recalculated, name):
    book = openpyxl.load_workbook(recalculated / f"{name}.xlsx", data_only=True)
    assert (numbers(named(book, "Input")) % 1 != 0).all()
    if "huge" in name:
        assert numbers(steps(book.active)["Head 1: scaled scores"]).max() > 1000
    assert_every_step_is_right(book, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_only_inputs_and_weights_are_constants(written, name):
    book = openpyxl.load_workbook(written / f"{name}.xlsx")
    cells = [cell for sheet in book for row in sheet.iter_rows() for cell in row if cell.value is not None]
    editable = {cell for n in book.defined_names if n != "Output" for row in named(book, n) for cell in row}
    assert {cell for cell in cells if cell.data_type == "n"} == editable
    functions = {f for cell in cells if cell.data_type == "f" for f in re.findall(r"([\w.]+)\(", cell.value)}
    assert functions <= {"SUMPRODUCT", "MMULT", "SQRT", "MAX", "EXP", "SUM", "IF", "ISNUMBER", "SIN", "COS"}


def test_the_default_suits_a_pencil_and_is_the_one_in_the_docs(written):
    found = steps(openpyxl.load_workbook(written / "default.xlsx", data_only=True).active)
    assert all(np.isin(numbers(found[title]), range(-2, 3)).all() for title in ("Input", "Query weights"))
    page = (Path(__file__).parents[2] / "docs/attention.md").read_text().replace("−", "-")
    for head in (1, 2):
        largest = numbers(found[f"Head {head}: softmax, the weights"]).max(1)
        assert largest.min() > 0.4 and largest.max() < 0.8
    for title in ("Input", "Head 1: scores", "Head 1: softmax, the weights", "Head 1: weighted sum", "Output"):
        assert "(" + ", ".join(f"{round(x, 3):g}" for x in numbers(found[title])[0]) + ")" in page


def test_a_right_answer_turns_green(cli, tmp_path):
    cli("worksheet", "--exercise", "scores")
    book = openpyxl.load_workbook("attention.xlsx")
    right = numbers(steps(openpyxl.load_workbook("attention.xlsx", data_only=True)["Solution"])["Head 1: scores"])
    blank = steps(book["Attention"])["Head 1: scores"][0]
    assert [cell.value for cell in blank] == [None] * 3
    blank[0].value, blank[1].value = right[0, 0] + 0.004, right[0, 1] + 7.125
    book.save("answered.xlsx")
    page = (convert(tmp_path, "html", ["answered.xlsx"]) / "answered.html").read_text().upper()
    for colour, answer in (("A6E3B0", blank[0]), ("FBD5D5", blank[1])):
        (shown,) = re.findall(f'BGCOLOR="#{colour}" SDVAL="(.*?)"', page)
        assert float(shown) == pytest.approx(answer.value)


@pytest.mark.parametrize("blanks", ["scores weights heads", "q", "scaled"])
def test_an_exercise_without_its_solution_holds_no_answer(cli, tmp_path, blanks):
    cli("worksheet", "--causal", "-o", "whole.xlsx")
    cli("worksheet", "--causal", "--no-solution", "--exercise", *blanks.split())
    whole = openpyxl.load_workbook("whole.xlsx", data_only=True).active
    book = openpyxl.load_workbook("attention.xlsx")
    assert book.sheetnames == ["Attention"] and book.active.max_column == whole.max_column
    stored = steps(openpyxl.load_workbook("attention.xlsx", data_only=True).active)
    assert not any(
        cell.value for title in ("Head 2: softmax, the sum", "Output") for row in stored[title] for cell in row
    )
    assert np.array_equal(numbers(stored["Keys"]), numbers(steps(whole)["Keys"]))
    for cell in (cell for step in steps(book.active).values() for row in step for cell in row if cell.value is None):
        cell.value = whole[cell.coordinate].value
    book.save("answered.xlsx")
    folder = convert(tmp_path, "xlsx", ["attention.xlsx", "answered.xlsx"])
    empty, answered = (
        steps(openpyxl.load_workbook(folder / name, data_only=True).active)["Output"]
        for name in ("attention.xlsx", "answered.xlsx")
    )
    assert not any(cell.value for row in empty for cell in row)
    np.testing.assert_allclose(numbers(answered), numbers(steps(whole)["Output"]), atol=1e-9)


def test_a_models_layer_gives_what_the_model_does(cli):
    model = headwise.Model(NETWORK)
    generator = np.random.default_rng(0)
    model.set_weights({name: generator.normal(0, 0.4, w.shape) for name, w in model.get_weights().items()})
    model.save("m.safetensors")
    np.save("x.npy", [[1, 2, 3, 4, 5], [3, 0, 7, 1, 9]])
    books = []
    for layer in (0, 1):
        cli("worksheet", "--model", "m.safetensors", "--layer", layer, "--data", "x.npy", "--sample", 1)
        books.append(openpyxl.load_workbook("attention.xlsx", data_only=True))
    assert "b_Q" in books[0].defined_names and "b_Q" not in books[1].defined_names
    np.testing.assert_allclose(numbers(named(books[0], "Output")), numbers(named(books[1], "Input")), atol=1e-4)
    np.testing.assert_allclose(numbers(named(books[1], "Output")), model.predict("x.npy")[1], atol=1e-4)


def test_tokens_stay_text(cli):
    tokens = ["=1+1", "@x", "+2", "#N/A", "007", "<r>&</r>", "{=A1}", "http://a.b", "_x0041_"]
    cli("worksheet", "--text", " ".join(tokens))
    book = openpyxl.load_workbook("attention.xlsx")
    labels = [row[0].offset(0, -1) for row in named(book, "Output")]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in labels] == [(t, "s", None) for t in tokens]


MATRIX = [[1.5, -2, 0], [0.25, 3, 1.125]]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("1.5,-2,0\n0.25,3,1.125\n", ["token 1", "token 2"]),
        ("\ufeffMy matrix;;\r\n;;\r\n1,5;-2;0\r\n\r\n0,25;3;1,125\r\n", ["token 1", "token 2"]),
        ("Week 3\n\ntoken,a,b,c\ncat,1.5,−2,0\n42,0.25,3,1.125\n", ["cat", "42"]),
        ("a,1.5,-2,0,seen\nb,0.25,3,1.125,seen\nTotal,1.75,1,1.125,\n", ["a", "b"]),
        ("token,1,2,3\ncat,1.5,-2,0\nsat,0.25,3,1.125\n", ["cat", "sat"]),
        ("Position,a,b,c\n1,1.5,-2,0\n2,0.25,3,1.125\n", ["1", "2"]),
        ("position,token,1,2,3\n1,cat,1.5,-2,0\n2,sat,0.25,3,1.125\n", ["cat", "sat"]),
        (",0,1,2\n0,1.5,-2,0\n1,0.25,3,1.125\n", ["0", "1"]),
        ("\t=a\t1,5\t-2\t0\n\tb\t0,25\t3\t1,125\nSource: class\n", ["=a", "b"]),
    ],
)
def test_input_files_as_people_save_them(cli, content, labels):
    Path("in.csv").write_bytes(content.encode())
    cli("worksheet", "--input", "in.csv", "-o", "first.xlsx")
    cli("worksheet", "--input", "first.xlsx", "-o", "second.xlsx")
    for name in ("first.xlsx", "second.xlsx"):
        cells = named(openpyxl.load_workbook(name), "Input")
        assert numbers(cells).tolist() == MATRIX
        assert [row[0].offset(0, -1).value for row in cells] == labels


def test_the_sheet_that_holds_numbers_is_read(cli):
    book = openpyxl.Workbook()
    for row in (["Author", "the class"], ["Week", 3], ["Topic", "attention"]):
        book.active.append(row)
    for title, factor in (("Matrix", 1), ("Doubled", 2)):
        sheet = book.create_sheet(title)
        for row in factor * np.array(MATRIX):
            sheet.append(row.tolist())
    book.save("in.xlsx")
    assert "Matrix, Doubled; the first is read, and --sheet" in cli("worksheet", "--input", "in.xlsx").err
    assert numbers(named(openpyxl.load_workbook("attention.xlsx"), "Input")).tolist() == MATRIX
    cli("worksheet", "--input", "in.xlsx", "--sheet", "Doubled")
    assert (numbers(named(openpyxl.load_workbook("attention.xlsx"), "Input")) / 2).tolist() == MATRIX


def test_mmult_never_meets_a_cleared_cell(written):
    """Excel's gives #VALUE! for one. LibreOffice's does not, so this is told from the formulas."""
    formulas = [str(cell.value) for row in openpyxl.load_workbook(written / "wide.xlsx").active for cell in row]
    operands = [x for formula in formulas for call in re.findall(r"MMULT\((.*?)\)", formula) for x in call.split(",")]
    assert operands and all(operand.endswith("+0") for operand in operands)


def test_a_users_own_workbook(cli):
    book = openpyxl.Workbook()
    for row in (["Title"], [], [None, None, "a", "b", "c"], [None, "x", *MATRIX[0]], [], [None, "y", "0,25", 3, 1.125]):
        book.active.append(row)
    book.save("in.xlsx")
    cli("worksheet", "--input", "in.xlsx")
    assert numbers(named(openpyxl.load_workbook("attention.xlsx"), "Input")).tolist() == MATRIX
    with zipfile.ZipFile("other.xlsx", "w") as archive:
        archive.writestr("content.xml", "")
    assert "cannot be read as an xlsx" in cli("worksheet", "--input", "other.xlsx", status=2).err


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("--tokens 1000000000", "", "expected 1 to 256"),
        ("--tokens 256 --width 512 --heads 64", "", "the limit is 1,500,000"),
        ("--width 5 --heads 2", "", "cannot share"),
        ("--heads 4 --kv-heads 3", "", "divisor"),
        ("--text one --tokens 2", "", "must agree"),
        ("--exercise scorse", "", "'scorse'"),
        ("--layer 1", "", "without a model"),
        ("-o a.csv", "", "does not end in .xlsx"),
        ("--input in.csv", "1,2\n3,\n", "row 2: an empty cell"),
        ("--input in.csv", "1,2\n3x,4\n5,6\n", "row 2: '3x' is not a number"),
        ("--input in.csv", "nan,2\nnan,4\n", "row 1: 'nan' is not a number"),
        ("--input in.csv", "1e200,1e200\n1,2\n", "scale it down"),
        ("--input in.csv", "1,2\n" * 300, "at most 256 rows"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(cli, arguments, content, message):
    Path("in.csv").write_text(content)
    assert message in cli("worksheet", *arguments.split(), status=2).err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
