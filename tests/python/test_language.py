import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import network
from support import python

from headwise import _core

NETWORKS = Path(__file__).parents[2] / "examples/networks"
TAGGER = (NETWORKS / "tagger.neural").read_text()


def read(text, name=""):
    return _core.summarize_network(b"test.neural", text if isinstance(text, bytes) else text.encode(), name)


def wiring(summary):
    return {layer["name"]: layer["inputs"] for layer in summary["layers"] if len(layer["inputs"]) > 1}


def arrays(summary):
    return {array["name"]: (array["shape"], array["ids"]) for array in summary["data"]}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("shape", "layers", "parameters"),
    [
        ("(64, 256)", 'MultiHeadAttention(num_heads:4, key_dim:32, mode:"cross")', 131_712),
        ("(20,)", "Embedding(20, 64) PositionalEncoding() TransformerEncoder(4, 128, 0) Output(20)", 36_052),
        ("(9, 32)", "MultiHeadAttention(4, use_bias=false)", count(torch.nn.MultiheadAttention(32, 4, bias=False))),
        ("(9, 32)", "MultiHeadAttention(4, 8, 2, num_kv_heads=1)", 33 * 32 + 33 * 8 + 33 * 2 + 9 * 32),
        ("(9, 32)", "MultiHeadAttention(3, 8, any_heads=true)", 3 * 33 * 24 + 25 * 32),
        ("(9, 32)", "TransformerDecoder(num_layers=3)", 3 * count(torch.nn.TransformerEncoderLayer(32, 8, 128))),
        (
            "(9, 32)",
            "TransformerEncoder(d_ff=8) TransformerDecoder(d_ff=8)",
            count(torch.nn.Transformer(32, 8, 1, 1, 8, batch_first=True)) - 128,
        ),
        ("(9, 32)", "PositionalEncoding(50, 'learnable') Flatten Dense(2, use_bias=False)", 50 * 32 + 288 * 2),
    ],
)
def test_parameters_are_counted_as_in_keras_and_pytorch(shape, layers, parameters):
    assert read(network(layers, shape))["parameters"] == parameters


@pytest.mark.parametrize(
    ("shape", "layers", "expected"),
    [
        ("(None, 40)", "Embedding(9, 8)", {"x": ([40], 9)}),
        ("(200)", "Embedding(9, 8)", {"x": ([200], 9)}),
        ("(None,)", "Embedding(9, 8)", {"x": ([None], 9)}),
        ("(30, 8)", "Embedding(9, 8)", {"x": ([30], 9)}),
        ("(None, 8)", "Dense(3)", {"x": ([8], None)}),
        ("(None, 8)", "MultiHeadAttention(2)", {"x": ([None, 8], None)}),
        ("(None, 5, 8)", "MultiHeadAttention(2, mode='cross')", {"x": ([5, 8], None), "context": ([None, 8], None)}),
        ("(5, 8), (7, 3)", "MultiHeadAttention(2, mode='cross')", {"x": ([5, 8], None), "context": ([7, 3], None)}),
        (
            "{a: (5, 8), b: (1, 1), c: (7, 3)}",
            "MultiHeadAttention(2, context=c)",
            {"a": ([5, 8], None), "c": ([7, 3], None)},
        ),
        ("(5,)", "Embedding(9, 8) TransformerEncoder() TransformerDecoder()", {"x": ([5], 9), "target": ([None], 9)}),
        (
            "[(None, 5), (None, 6)]",
            "Embedding(9, 8) TransformerEncoder TransformerDecoder",
            {"x": ([5], 9), "context": ([6], 9)},
        ),
    ],
)
def test_inputs_mean_what_their_first_layer_needs(shape, layers, expected):
    found = arrays(read(network(layers, shape)))
    del found["y"]
    assert found == expected


def test_labels_follow_the_output_and_the_loss():
    assert arrays(read(network("Output(5)")))["y"] == ([10], 5)
    assert arrays(read(network("GlobalMaxPooling1D() Output(5)", sections="loss: categorical_crossentropy")))["y"] == (
        [5],
        None,
    )
    assert read(network("Output(1, sigmoid)"))["loss"] == "binary_crossentropy"


def test_a_bare_add_follows_post_norm_and_pre_norm_blocks():
    post = read(network("Embedding(9, 16) PositionalEncoding { Dense(16) Add LayerNorm Dense(16) Add() }", "(5,)"))
    assert wiring(post) == {
        "add_1": ["dense_1", "positional_encoding_1"],
        "add_2": ["dense_2", "layer_normalization_1"],
    }
    pre = read(network("LayerNorm Dense(16) Add LayerNorm Dense(16) Add"))
    assert wiring(pre) == {"add_1": ["dense_1", "x"], "add_2": ["dense_2", "add_1"]}
    assert wiring(read(network("Embedding(9, 16) Dense(16) Add", "(5,)"))) == {"add_1": ["dense_1", "embedding_1"]}


def test_a_decoder_reads_the_encoder_and_its_own_embedding():
    summary = read((NETWORKS / "translator.neural").read_text())
    assert wiring(summary) == {"transformer_decoder_1": ["positional_encoding_2", "transformer_encoder_1"]}
    assert arrays(summary) == {"source": ([None], 300), "target": ([None], 400), "y": ([None], 400)}


def test_macros_nest_repeat_and_calculate():
    macros = "define In(n, twice=$n * 2) { Dense($twice - -1) }"
    macros += "define Out($w) { In(($w + 2) / 2) * $w } define Last { Out(2) }"
    summary = read(network("ResidualConnection() { Last; Dense(16) } * 2", macros=macros))
    assert [layer["output_shape"][1] for layer in summary["layers"]] == [5, 5, 16, 16] * 2
    assert wiring(summary) == {"add_1": ["dense_3", "x"], "add_2": ["dense_6", "add_1"]}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("SGD", ("SGD", 0.01)),
        ("'adamw'", ("AdamW", 0.001)),
        ('"SGD(lr=0.5, momentum=0.9)"', ("SGD", 0.5)),
        ("Adam(learning_rate=HPO(log_range(1e-4, 1e-2)), beta_1: .8,)", ("Adam", 1e-4)),
        ("Adam(ExponentialDecay(HPO(range(0.1, 0.3, step=0.1)), 100, 0.9))", ("Adam", 0.1)),
    ],
)
def test_an_optimizer_may_be_a_name_a_string_or_a_call(written, expected):
    summary = read(network("Dense(1)", sections=f"optimizer: {written}"))
    assert (summary["optimizer"], summary["learning_rate"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (network("Dense(HPO(choice(3, 4)))"), "HPO takes its first value, 3"),
        (network('Dense(3) @ "cuda:0"'), "device is ignored"),
        (network("Dense(3)", sections="execute { device: 'auto' }"), "execute is ignored"),
        (network("Dense(3, name='head')"), "no name; it is ignored"),
        (network("Dense(3)", sections="metrics: ['accuracy', 'f1']"), "metric is ignored"),
        (network("Dense", macros="define Dense { Flatten }"), "shadows the built-in"),
        (network("MultiHeadAttention(2, 8)"), "cannot see the order"),
        (network("MultiHeadAttention(2, rope=true) * 3"), "key_dim is width / num_heads = 8"),
        (network("Dense(3)", "(4,), (5,)"), "no layer reads the input context"),
    ],
)
def test_what_is_not_honoured_is_said_once(text, message):
    (remark,) = read(text)["messages"]
    assert message in remark


DOUBLING = "define M0 { %s }" + "".join(f"define M{i + 1} {{ M{i} M{i} }}" for i in range(50))
GROWING = "define L0(a) { Dense(1) }" + "".join(f"define L{i + 1}(a) {{ L{i}([$a, $a]) }}" for i in range(50))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no network"),
        (network("Dnese(3)"), "did you mean Dense?"),
        (network("Conv2D(3, 3)"), "Conv2D is not a layer that Headwise has"),
        (network("MultiHeadAttention(num_head=2)"), "did you mean num_heads?"),
        (network("Dense(3, 'rleu')"), "did you mean relu?"),
        (network("Dense(3)", sections="optimiser: Adam"), "did you mean optimizer?"),
        (network("MultiHeadAttention(3, 8)"), "does not divide the width 16"),
        (network("MultiHeadAttention(2, embed_dim=8)"), "the input's width is 16"),
        (network("Embedding(9, 8)"), "expected the shape (length,)"),
        (network("Residual { Dense(3) }"), "cannot add the shape (10, 3) to (10, 16)"),
        (network("GlobalAveragePooling1D() * 2"), "needs a sequence"),
        (network("Dense(5 / 2)"), "units is 2.5"),
        (network("Dense(5 / 0)"), "divides by zero"),
        (network("Dense(units=3, 'relu')"), "needs a name"),
        (network("Dense(3, “relu”)"), "curly quote"),
        (network("A", macros="define A { B } define B { A }"), "calls itself"),
        (network("A(1)", macros="define A(width) { Dense($widht) }"), "did you mean width?"),
        (network("Dense(3) /* open"), "no closing */"),
        (network("Dense(3)")[:-1], "to close the bracket on line 1"),
        (network("Dense(3)") + network("Dense(3)").replace("N", "M"), "pick one with --network: N, M"),
        (network("Dense(3) * 1000000000"), "limit of 10000 layers"),
        (network("M50", macros=DOUBLING % "Dense(1)"), "limit of 10000 layers"),
        (network("M50", macros=DOUBLING % ""), "limit of 500000 steps"),
        (network("L50(1)", macros=GROWING), "limit of 500000 steps"),
        (network("{" * 10**5), "deeper than the limit"),
        (network("Dense(" + "(" * 10**5), "deeper than the limit"),
        (network("Dense(100000) * 2"), "limit of 1000000000 parameters"),
        (network("Dense(1000)", "(16000000, 4)"), "intermediate values"),
    ],
    ids=lambda value: value[-40:],
)
def test_an_error_points_into_the_file(text, message):
    with pytest.raises(ValueError, match=r"(?s)^test\.neural:\d+:\d+: error: .*\^$") as caught:
        read(text)
    assert message in str(caught.value)


def test_the_caret_counts_characters_and_follows_windows_lines():
    with pytest.raises(ValueError, match="Dnese") as caught:
        read("network N {\r\n input: (3,) layers:\r\n\t/* é */ Dnese(3) }")
    place, line, caret = str(caught.value).splitlines()
    assert place.startswith("test.neural:3:10: ")
    assert line.index("Dnese") == caret.index("^")


def test_files_as_people_save_them_read_alike():
    encoded = TAGGER.encode()
    for same in (
        b"\xef\xbb\xbf" + encoded,
        encoded.replace(b"\n", b"\r\n"),
        encoded.replace(b"\n", b"\r"),
        b"# caf\xe9\n" + encoded.rstrip(),
        TAGGER.upper().replace("TAGGER {", "Tagger {"),
        TAGGER.replace("  ", "\xa0"),
    ):
        assert read(same) == read(TAGGER)
    with pytest.raises(ValueError, match="UTF-16"):
        read(TAGGER.encode("utf-16"))


TOKENS = re.findall(r'"[^"]*"|[$\w.]+|\S', TAGGER.partition("\n")[2])


@given(
    st.lists(
        st.sampled_from([" ", "\t", "\r\n", " # } é\n", "/* { */", " // *\n"]),
        min_size=len(TOKENS),
        max_size=len(TOKENS),
    )
)
def test_spacing_and_comments_mean_nothing(gaps):
    summary = read("".join(f"{token} {gap}" for token, gap in zip(TOKENS, gaps, strict=True)))
    assert summary == read(TAGGER)


@settings(max_examples=1000)
@given(
    st.dictionaries(
        st.integers(0, len(TOKENS) - 1), st.sampled_from(["", "-1", "1e999", "None", "[", *TOKENS]), max_size=3
    )
)
def test_any_edit_gives_a_consistent_graph_or_a_diagnostic(edits):
    try:
        summary = read(" ".join(edits.get(index, token) for index, token in enumerate(TOKENS)))
    except ValueError as diagnostic:
        assert re.match(r"test\.neural:1:\d+: error: ", str(diagnostic))
    else:
        known = {array["name"] for array in summary["data"]}
        for layer in summary["layers"]:
            assert set(layer["inputs"]) <= known
            known.add(layer["name"])


def test_the_summary_command(tmp_path):
    file = tmp_path / "two.neural"
    file.write_text(TAGGER + network("Dense(1)"))
    assert python("-m", "headwise", "summary", file).returncode == 2
    assert python("-m", "headwise", "summary", tmp_path / "missing.neural").returncode == 2
    assert (
        json.loads(python("-m", "headwise", "summary", file, "--network", "Tagger", "--json").stdout)["parameters"]
        == 67_913
    )
    printed = python("-m", "headwise", "summary", file, "--network", "Tagger").stdout
    assert "67,913 parameters" in printed
    assert re.search(r"x +\(samples, 40\) +integers from 0 to 499", printed)
