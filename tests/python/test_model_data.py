"""Reading users' data files."""

import io
import unicodedata
import zipfile

import numpy as np
import pytest
from networks import EXAMPLES, network

import headwise
from headwise._models.data import Reader

CLASSIFIER = network("Embedding(30, 8, true) GlobalAveragePooling1D() Output(3)", "(4,)")
FREE_CLASSIFIER = CLASSIFIER.replace("(4,)", "(None,)")
TAGGER = network("Embedding(30, 8, true) MultiHeadAttention(2, rope=true) Output(3)", "(3,)")
CAUSAL = network("Embedding(30, 8) TransformerDecoder(2) Output(30)", "(3,)")
REGRESSOR = network("Dense(1)", "(2,)")
REVIEWS = 'text,label\n"good, très good",pos\nbad,neg\n"say ""so""",pos\n'


@pytest.fixture
def read(tmp_path):
    def read(source, content, name="data.csv", training=True, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        model = headwise.Model(source) if isinstance(source, str) else source
        arrays = Reader(model._core, training, **options).read(tmp_path / name)
        return {key: array.tolist() for key, array in arrays.items()} | (
            {"classes": model.classes} if model.classes else {}
        )

    return read


@pytest.mark.parametrize(
    "content",
    [
        REVIEWS,
        REVIEWS.replace("\n", "\r\n").encode("utf-8-sig"),
        REVIEWS.replace("\n", "\r").encode("utf-32"),
        REVIEWS.replace("è", "e\u0300").rstrip(),
        'Text;Label\ngood, très good;pos\nbad;neg\n"say ""so""";pos\n',
        'sep=;\nText;Label\ngood, très good;pos\nbad;neg\n"say ""so""";pos\n',
        'text\tlabel\ngood, très good\tpos\nbad\tneg\nsay "so"\tpos\n'.encode("utf-16"),
        'My reviews,,\n,,\n,label,text,\n,pos,"Good, TRÈS good",\n,,,\n, neg ,bad\n,POS,say “so”\n\n',
        ',text,label\n0,"good, très good",pos\n1,bad,neg\n,text,label\n2,"say ""so""",pos\n',
        REVIEWS.partition("\n")[2],
        'pos,"good,\ntrès good"\nneg,bad\npos,"say ""so"""\n',
    ],
)
def test_text_and_labels_as_people_save_them(read, content):
    assert read(CLASSIFIER, content) == {
        "x": [[3, 4, 8, 3], [5, 0, 0, 0], [6, 2, 7, 2]],
        "y": [1, 0, 1],
        "classes": ["neg", "pos"],
    }


@pytest.mark.parametrize(
    "content",
    [
        "1,2,3,4,2\n5,6,0,0,0\n",
        "1.0;2.0;3.0;4.0;2.0\n5;6;0;0;0\n",
        "a,b,c,d,e\n1,2,3,4,2\n5,6,0,0,0\n",
        "label,t1,t2,t3,t4\n2,1,2,3,4\n0,5,6,,\n",
        ",0,1,2,3,4\n0,1,2,3,4,2\n1,5,6,0,0,0\n",
        "label,t4,t3,note,t2,t1\n2,4,3,7,2,1\n0,0,0,7,6,5\n",
        "1 2 3 4,2\n5 6,0\n",
        'y,x\n2,"[1, 2, 3, 4]"\n0,"[5, 6]"\n',
    ],
)
@pytest.mark.parametrize("source", [CLASSIFIER, FREE_CLASSIFIER])
def test_token_ids_as_people_save_them(read, source, content):
    assert read(source, content) == {"x": [[1, 2, 3, 4], [5, 6, 0, 0]], "y": [2, 0]}


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        (TAGGER, "1,2,3,0,1,2\n", {"x": [[1, 2, 3]], "y": [[0, 1, 2]]}),
        (TAGGER, "x,y\n1 2 3,0 1 2\n4,1\n", {"x": [[1, 2, 3], [4, 0, 0]], "y": [[0, 1, 2], [1, 0, 0]]}),
        (CAUSAL, "1,2,3,4\n", {"x": [[1, 2, 3]], "y": [[2, 3, 4]]}),
        (CAUSAL, "1 2 3 4\n", {"x": [[1, 2, 3]], "y": [[2, 3, 4]]}),
        (REGRESSOR, "a;b;y\n1,5;−2;1.234,5\n", {"x": [[1.5, -2]], "y": [[1234.5]]}),
        (REGRESSOR, '1.234,2e1,"1,000.5"\n', {"x": [[1.234, 20]], "y": [[1000.5]]}),
        (
            CLASSIFIER,
            "a,1\nb,2\nc,3\n",
            {"x": [[2, 0, 0, 0], [3, 0, 0, 0], [4, 0, 0, 0]], "y": [0, 1, 2], "classes": ["1", "2", "3"]},
        ),
        (
            CLASSIFIER[:-1] + 'loss: "categorical_crossentropy" }',
            "1,2,3,4,1\n",
            {"x": [[1, 2, 3, 4]], "y": [[0, 1, 0]]},
        ),
        (
            CLASSIFIER.replace("3)", "1, 'sigmoid')"),
            "1,2,3,4,TRUE\n1,2,3,4,False\n",
            {"x": [[1, 2, 3, 4]] * 2, "y": [1, 0], "classes": ["False", "TRUE"]},
        ),
        (
            EXAMPLES["translator"],
            "source,target\nb a,ba\na a,a\n",
            {"source": [[3, 2], [2, 2]], "target": [[2, 5, 4], [2, 4, 0]], "y": [[5, 4, 3], [4, 3, 0]]},
        ),
    ],
)
def test_each_kind_of_table(read, source, content, expected):
    assert read(source, content) == expected


def test_plain_text_is_cut_into_windows(read):
    assert read(CAUSAL, "abcaba", "data.txt") == {"x": [[2, 3, 4], [4, 2, 3]], "y": [[3, 4, 2], [2, 3, 2]]}
    assert read(CAUSAL, "a b, a", "data.txt", tokens="words") == {"x": [[2, 4, 3]], "y": [[4, 3, 2]]}


def test_columns_can_be_named(read):
    content = "who,said,stars\nann,fine day,2\n"
    assert read(CLASSIFIER, content, columns=["said", "stars"]) == {"x": [[3, 2, 0, 0]], "y": [2]}


def test_running_needs_no_labels(read):
    assert read(CLASSIFIER, "1,2,3,4\n", training=False) == {"x": [[1, 2, 3, 4]]}
    model = headwise.Model(CLASSIFIER)
    read(model, REVIEWS)
    assert read(model, "text\nbad new\n", training=False)["x"] == [[5, 1, 0, 0]]
    with pytest.raises(ValueError, match="row 2: the label 'so-so' is none of the model's: neg, pos"):
        read(model, "text,label\nbad,so-so\n", training=False)


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        (CLASSIFIER, "1,2,3,4,0\n\n1,2,30,4,0\n", "row 3: '30' is not a token id from 0 to 29"),
        (CLASSIFIER, "1,2,3,4,0\n1,NaN,3,4,0\n", "row 2: 'NaN' is not a number"),
        (CLASSIFIER, "1,2,3,4,0\n1,,3,4,0\n", "row 2: an empty cell is not a number"),
        (CLASSIFIER, "1,2,3,4,0\n1,2,3,0\n", "row 2: it has 4 cells; expected 5"),
        (CLASSIFIER, "1,2,3,4,0\n1,2,3,4,7\n", "row 2: '7' is not a class from 0 to 2"),
        (CLASSIFIER, "1 2 3 4 5,0\n", "row 1: x has 5 numbers; expected 4"),
        (CLASSIFIER, "1;2;1.000;4;0\n", "row 1: '1.000' may have a decimal mark or a thousands separator"),
        (CLASSIFIER, "text,label\ngood,pos\nbad, sad,neg\n", "row 3: it has more cells than the header"),
        (CLASSIFIER, 'text,label\n"good,pos\nbad,neg\n', "row 2: a quotation mark is not closed"),
        (CLASSIFIER, "text,label\ngood,pos\nbad,\n", "row 3: the label is missing"),
        (CLASSIFIER, "text,label\na,p\nb,q\nc,r\nd,s\n", "row 5: 's' is the rarest of 4 labels"),
        (CLASSIFIER, "who,said,stars\nann,fine day,2\n", "--columns"),
        (CLASSIFIER, "text,label\n", "has a header, but no rows"),
        (CLASSIFIER, " \n,\n", "is empty"),
        (CLASSIFIER, b"PK\3\4\0\0\xff\xff", "save it as xlsx or CSV"),
        (CLASSIFIER, b"\x89PNG\0\0", "is not text in UTF-8"),
        (CLASSIFIER, b"\xd0\xcf\x11\xe0", "old .xls workbook"),
        (TAGGER, "text,label\ngood day,pos\n", "GlobalAveragePooling1D"),
        (TAGGER, "x,y\n1 2 3,0 1\n", "row 2: y has 2 labels, which is fewer than x has tokens"),
        (REGRESSOR, "1,2,inf\n", "'inf' is not a number"),
    ],
)
def test_a_bad_table_names_the_row(read, source, content, message):
    with pytest.raises(ValueError, match=message):
        read(source, content)


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def test_numpy_files(read):
    archive = saved(np.savez_compressed, X=[[1.0, 2.0]], Y=[3], notes=np.array([{}]))
    assert read(REGRESSOR, archive, "data.npz") == {"x": [[1, 2]], "y": [3]}
    assert read(CAUSAL, saved(np.save, [[1, 2, 3, 4]]), "data.npy") == {"x": [[1, 2, 3]], "y": [[2, 3, 4]]}
    for cut in (0, 3, 40, len(archive) - 5):
        with pytest.raises(ValueError, match=r"data\.npz cannot be read"):
            read(REGRESSOR, archive[:cut], "data.npz")
    with pytest.raises(ValueError, match="x holds Python objects, which are never unpickled"):
        read(REGRESSOR, saved(np.savez, x=np.array([{}]), y=[1]), "data.npz")
    with pytest.raises(ValueError, match="no array x; it has arr_0"):
        read(REGRESSOR, saved(np.savez, [1]), "data.npz")
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as other:
        other.writestr("x", "not an array")
    with pytest.raises(ValueError, match="x has the type"):
        read(REGRESSOR, stream.getvalue(), "data.npz", training=False)


def test_words_in_other_scripts(read):
    model = headwise.Model(FREE_CLASSIFIER)
    read(model, "text,label\nDon’t ÉTÉ Привет 你好😀 (x_1),a\n")
    tokens = model._core.language()["source"]["tokens"][2:]
    assert sorted(tokens) == sorted(["don't", "été", "привет", "你", "好", "😀", "(", "x_1", ")"])


def test_letter_case_agrees_with_pythons_tables(read):
    """Past these blocks, Python's version of Unicode would matter."""
    letters = [chr(code) for code in (*range(0x41, 0x590), *range(0x1E00, 0x2000)) if chr(code).casefold() != chr(code)]
    letters = [letter for letter in letters if letter != "İ" and unicodedata.is_normalized("NFC", letter)]
    model = headwise.Model(FREE_CLASSIFIER.replace("30", "2000"))
    ids = read(model, f"text,label\n{''.join(letters)},a\n", tokens="characters")["x"][0]
    tokens = model._core.language()["source"]["tokens"]
    assert "".join(tokens[each] for each in ids) == "".join(letters).casefold()
