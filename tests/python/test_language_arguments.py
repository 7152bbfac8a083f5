"""An argument that would change the numbers is honoured, in Keras's and PyTorch's spellings too, or is an error."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from networks import graph_of, network

import headwise

IDS = "(None,)"
PAIR = "Embedding(9, 8) TransformerEncoder(2)"


def built(layers, *rest):
    return graph_of(headwise.Model(network(layers, *rest)))


@pytest.mark.parametrize(
    ("layer", "written", "meant"),
    [
        ("MultiHeadAttention(2, %s)", "use_causal_mask=true", "causal=true"),
        ("MultiHeadAttention(2, %s)", "is_causal=True", "causal=true"),
        ("MultiHeadAttention(2, %s)", "bias=false", "use_bias=false"),
        ("MultiHeadAttention(2, %s)", "sliding_window=3", "window=3"),
        ("MultiHeadAttention(2, %s)", "head_dim=4, num_key_value_heads=1", "key_dim=4, num_kv_heads=1"),
        ("TransformerEncoder(%s)", "nhead=2, dim_feedforward=5", "2, 5"),
        ("TransformerDecoder(%s)", "tgt_is_causal=false", "causal=false"),
        ("Dense(3, %s)", "in_features=16, bias=false", "use_bias=false"),
        ("Output(3, %s)", "activation=None", "linear"),
        ("Dense(3, %s)", "bias=None", "use_bias=false"),
        ("MultiHeadAttention(2, %s)", "use_bias=None", "use_bias=false"),
        ("TransformerEncoder(%s)", "dropout=None", "dropout=0"),
        ("LayerNormalization(%s)", "normalized_shape=(16,), eps=0.5", "0.5"),
    ],
)
def test_other_spellings_build_the_same_network(layer, written, meant):
    assert built(layer % written) == built(layer % meant) != built(layer % "")


def test_arguments_that_describe_the_inputs():
    assert built("Dropout(p=0.3)") == built("Dropout(0.3)")
    assert built("Embedding(num_embeddings=9, embedding_dim=8, input_length=5)", IDS) == built(
        "Embedding(9, 8)", "(5,)"
    )
    assert built("MultiHeadAttention(2, mode=cross, kdim=3, vdim=3)")["nodes"][1]["shape"] == [None, 3]
    assert built(f"{PAIR} TransformerDecoder(2, context=b) * 2", "{a: (5,), b: (6,)}")["nodes"][-1]["shape"] == [6, 8]


def test_a_block_in_pytorchs_words_computes_what_pytorch_does():
    arguments = "d_model=16, nhead=2, dim_feedforward=8, dropout=0, layer_norm_eps=0.5, batch_first=False"
    model = headwise.Model(network(f"TransformerEncoder({arguments}, is_causal=True)"))
    stock = torch.nn.TransformerEncoderLayer(16, 2, 8, 0, layer_norm_eps=0.5)
    query, key, value, *others = (torch.from_numpy(w.T) for w in model.get_weights().values() if w.ndim == 2)
    with torch.no_grad():
        stock.self_attn.in_proj_weight.copy_(torch.cat([query, key, value]))
        for linear, weight in zip((stock.self_attn.out_proj, stock.linear1, stock.linear2), others, strict=True):
            linear.weight.copy_(weight)
            linear.bias.zero_()
        x = torch.randn(10, 3, 16)
        expected = stock(x, torch.nn.Transformer.generate_square_subsequent_mask(10))
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("optimizer: AdamW(weight_decay=None)", "optimizer: AdamW(weight_decay=0)"),
        ("optimizer: Adam(betas=(0.5, 0.6))", "optimizer: Adam(beta_1=0.5, beta_2=0.6)"),
        ("optimizer: Adam(weight_decay=0.1, decoupled_weight_decay=True)", "optimizer: AdamW(weight_decay=0.1)"),
        (
            "optimizer: SGD(global_clipnorm=2) train { epochs: 3 }",
            "optimizer: SGD train { epochs: 3, gradient_clip: 2 }",
        ),
        ("loss: 'BinaryCrossentropy(from_logits=True)'", "loss: binary_crossentropy"),
    ],
)
def test_other_spellings_train_alike(written, meant):
    assert built("Dense(3)", "(4,)", written) == built("Dense(3)", "(4,)", meant) != built("Dense(3)", "(4,)")


#: Where each class's arguments go in a network, as its layers, shape and sections.
PLACES = [
    (("MultiHeadAttention(2, %s)",), [keras.layers.MultiHeadAttention, torch.nn.MultiheadAttention]),
    (("TransformerEncoder(%s)",), [torch.nn.TransformerEncoderLayer]),
    (("TransformerDecoder(%s)",), [torch.nn.TransformerDecoderLayer]),
    (("Embedding(9, 8, %s)", IDS), [keras.layers.Embedding, torch.nn.Embedding]),
    (("LayerNormalization(%s)",), [keras.layers.LayerNormalization, torch.nn.LayerNorm]),
    (("Dense(3, %s)",), [keras.layers.Dense, torch.nn.Linear]),
    (("Dropout(0.1, %s)",), [keras.layers.Dropout]),
    (("GlobalAveragePooling1D(%s)",), [keras.layers.GlobalAveragePooling1D]),
    (("Flatten(%s)",), [keras.layers.Flatten, torch.nn.Flatten]),
    (("Output(3)", "(4,)", "optimizer: Adam(%s)"), [keras.optimizers.Adam, torch.optim.Adam]),
    (("Output(3)", "(4,)", "optimizer: SGD(%s)"), [keras.optimizers.SGD, torch.optim.SGD]),
    (
        ("Output(3)", "(4,)", "loss: sparse_categorical_crossentropy(%s)"),
        [keras.losses.SparseCategoricalCrossentropy, torch.nn.CrossEntropyLoss],
    ),
    (("Output(3)", "(4,)", "train { %s }"), [keras.Model.fit]),
]
#: They name things, or choose how the same numbers are computed.
NO_NUMBERS = {
    *("name", "device", "verbose", "flash_attention", "norm_type", "foreach", "fused", "capturable", "differentiable"),
    *("ema_momentum", "ema_overwrite_frequency", "validation_batch_size"),
}


@pytest.mark.parametrize(("place", "classes"), PLACES, ids=lambda value: value[-1] if isinstance(value, tuple) else "")
def test_no_argument_of_keras_or_pytorch_is_dropped(place, classes):
    def graph(argument):
        try:
            return graph_of(headwise.Model(network(*place) % argument))
        except ValueError:
            return None

    for parameter in (each for kind in classes for each in inspect.signature(kind).parameters.values()):
        name, default = parameter.name, parameter.default
        if default is parameter.empty or callable(default) or name in ("x", "y", "_weight"):
            continue
        usual = graph(f"{name}={default!r}")
        assert usual or name == "embeddings_initializer", name  # Keras's tables start ten times smaller than ours.
        others = [not default] if isinstance(default, bool) else [0.25, 3, "other"]
        accepted = filter(None, (graph(f"{name}={other!r}") for other in others))
        assert name in NO_NUMBERS or all(each != usual for each in accepted), name


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("Dense(3, sparsity=0.5)",), "Dense has no sparsity; it takes units, activation"),
        (("Dense(3, kernel_regularizer='l2')",), "has only kernel_regularizer=None; the optimizer's weight_decay"),
        (("TransformerEncoder(batch_first=None)",), "batch_first cannot be None"),
        (("TransformerDecoder(tgt_is_causal=None)",), "causal cannot be None"),
        (("LayerNormalization(eps=None)",), "epsilon cannot be None"),
        (("Dense(3)", "(4,)", "optimizer: Adam(lr=None)"), "learning_rate cannot be None"),
        (("Dense(3, in_features=5)",), "the input's width is 16"),
        (("Dense(3, gelu(approximate='tanh'))",), "has only approximate=false"),
        (("Dense(3, relu(0.1))",), "takes at most 0 arguments"),
        (("Residual(dropout=0.1) { Dense(16) }",), "Residual has no dropout"),
        (("MultiHeadAttention(2, causal=true, is_causal=false)",), "causal is given twice"),
        (("TransformerDecoder(context=b)", "{a: (5, 8), b: (6, 8)}"), "there is no encoder"),
        ((f"{PAIR} Embedding(9, 8) TransformerDecoder(context=a)", "{a: (5,), b: (6,)}"), "target is b already"),
        (("Embedding(9, 8) TransformerEncoder(use_attention_mask=true)", IDS), "mask_zero, which is false"),
        (("Embedding(9, 8, true) TransformerEncoder(use_attention_mask=false)", IDS), "mask_zero, which is true"),
        (("Embedding(9, 8, padding_idx=0)", IDS), "mask_zero=true hides the id 0"),
        (("Embedding(9, 8, input_length=4)", "(5,)"), "input_length is 4"),
        (("Output(3)", "(4,)", "loss: categorical_crossentropy(from_logits=true)"), "ends in a softmax"),
        (("Dense(3)", "(4,)", "loss: binary_crossentropy(from_logits=false)"), "ends in no softmax"),
        (("Dense(3)", "(4,)", "optimizer: Adam(momentum=0.9)"), "Adam has no momentum"),
        (("Dense(3)", "(4,)", "optimizer: Adam(beta_1=0.5, betas=(0.5, 0.6))"), "given twice"),
        (("Dense(3)", "(4,)", "optimizer: Adam(ExponentialDecay(0.1, 5, 0.5, warmup=3))"), "has no warmup"),
        (("Dense(3)", "(4,)", "optimizer: SGD(global_clipnorm=1) train { gradient_clip: 2 }"), "keep one of them"),
        (("Dense(3)", "(4,)", "train { class_weight: {1: 5} }"), "class_weight needs a cross-entropy"),
        (("Output(3)", "(4,)", "train { class_weight: [1, 5] }"), "expected a weight for each class"),
        (("Output(3)", "(4,)", "train { class_weight: {O: 1, B-PER: 5} }"), "needs quotes"),
        (("Output(3)", "(4,)", "train { class_weight: {-1: 5} }"), "needs quotes"),
        (("Output(3)", "(4,)", "train { class_weight: {very good: 5} }"), '"very good": 2'),
        (("Output(3)", "(4,)", "train { class_weight: {größe: 5} }"), "only a string in quotes"),
        (("Output(3)", "(4,)", "train { class_weight: {1: -5} }"), "the weight is -5"),
        (("Output(3)", "(4,)", "train { class_weight: {1: 5, '1': 2} }"), "the class 1 is given twice"),
        (("Dense(3)", "(4,)", "batch_size: 8"), "a network has no batch_size"),
        (("Dense(3)", "(4,)", "execution { precision: 'fp16' }"), "has no precision"),
        (("Dense(3)", "(4,)", "metrics: [accuracy(threshold=0.9)]"), "has no threshold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_numbers_and_is_not_honoured_is_an_error(parts, message):
    with pytest.raises(ValueError, match=": error: ") as caught:
        built(*parts)
    assert message in str(caught.value)


def test_a_stored_model_runs_its_graph_whatever_its_source_says():
    """It was saved when these arguments were still ignored. Never write it again."""
    stored = headwise.Model(Path(__file__).parents[1] / "data/ignored_arguments.safetensors")
    assert "use_causal_mask=true) Dense(1, bias=false, kernel_regularizer=l2)" in stored.source
    plain = headwise.Model(network("MultiHeadAttention(2) Dense(1)", "(3, 4)"))
    plain.set_weights(stored.get_weights())
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    assert stored.predict(x).tolist() == plain.predict(x).tolist()


def test_bytes_that_are_not_utf8_are_never_guessed_at(tmp_path):
    file = tmp_path / "n.neural"
    file.write_bytes(("# сеть\n" + network("Dense(1)")).encode("cp1251"))
    model = headwise.Model(file)
    assert model.source.startswith("# \ufffd\ufffd\ufffd\ufffd\n")
    assert "a comment is not UTF-8" in model.summary()["messages"][0]
    file.write_bytes(network("Dense(1)", "{'вход': (3,)}").encode("cp1251"))
    with pytest.raises(ValueError, match="this string is not UTF-8"):
        headwise.Model(file)
