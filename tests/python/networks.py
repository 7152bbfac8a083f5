"""Networks and data for the tests of headwise.Model."""

import importlib.util
import re
from pathlib import Path

import numpy as np

EXAMPLE_FOLDER = Path(__file__).parents[2] / "examples/networks"
EXAMPLES = {path.stem: path.read_text() for path in sorted(EXAMPLE_FOLDER.glob("*.neural"))}


def network(layers, shape="(10, 16)", sections="", macros=""):
    return f"{macros} network N {{ input: {shape} layers: {layers} {sections} }}"


#: Between them, every layer, option, loss and optimizer that the examples leave out.
FEATURES = {
    "activations": network(
        'Dense(19, "tanh") Residual { Dense(19, "swish", use_bias=false) } Residual { Activation("sigmoid") } '
        'Dense(70, "gelu") Residual { Activation("softmax") Dense(70) } Activation("relu") Flatten() Dense(3)',
        "(3, 2, 5)",
        'optimizer: SGD(0.05, momentum=0.9, weight_decay=0.01) loss: "mse"',
    ),
    "odd_heads": network(
        "MultiHeadAttention(3, 5, 7, any_heads=true, use_bias=false, window=3) Add() LayerNormalization(0.01) "
        "MultiHeadAttention(2, 8, 3) GlobalMaxPooling1D() Output(1, 'sigmoid')",
        "(None, 16)",
        "optimizer: Adam(0.01, beta_1=0.8, beta_2=0.9, epsilon=1e-4, weight_decay=0.1) train { gradient_clip: 0.05 }",
    ),
    "padding": network(
        "Embedding(11, 12, true) PositionalEncoding(30, 'learnable') "
        "Residual { MultiHeadAttention(3, causal=true) } MultiHeadAttention(6, rope=true, num_kv_heads=2, window=2) "
        "TransformerEncoder(2, 300, 0, norm_first=true, activation='gelu', causal=true, layer_norm_eps=0.1) "
        "GlobalMaxPooling1D() Output(4, 'linear')",
        "(None,)",
        'loss: "categorical_crossentropy" optimizer: AdamW(ExponentialDecay(0.01, 3, 0.5, staircase=true))',
    ),
    "shared_embedding": network(
        "Embedding(9, 8, true) PositionalEncoding(26, 'learnable') TransformerEncoder(2, 9, 0) "
        "TransformerDecoder(2, 9, 0, num_layers=2, norm_first=true) Output(9)",
        "(7,)",
        "optimizer: Adam(ExponentialDecay(0.01, 3, 0.5))",
    ),
    "length_first": network(
        "PositionalEncoding() MultiHeadAttention(1, batch_first=false, mode='cross', causal=true, window=2) "
        "MultiHeadAttention(3, 4, any_heads=true, context='class', rope=true) Output(2, 'linear')",
        "{ 'a b': (9, 7), memory: (None, 5), class: (3, 7) }",
        'loss: "binary_crossentropy"',
    ),
    "pooled_probabilities": network(
        "Embedding(9, 8, true) Residual { Residual { Dense(8) } Dropout(0) } Output(3) GlobalAveragePooling1D()",
        "(6,)",
        'loss: "sparse_categorical_crossentropy" optimizer: "SGD"',
    ),
    "binary_softmax": network("Dense(4, 'relu') Output(2)", "(5,)", 'loss: "binary_crossentropy"'),
}


def without_dropout(source):
    return re.sub(r"((?:dropout|rate)[:=])0\.1\b", r"\g<1>0", source)


def graph_of(model):
    return model._core.graph()


def random_data(model, samples, seed=0, length=12):
    """Token rows end in padding. One is all padding, and one begins with it."""
    rng, summary = np.random.default_rng(seed), model.summary()
    data = {}
    for array in summary["data"]:
        shape = [samples, *(length if size is None else size for size in array["shape"])]
        if array["ids"] is not None:
            values = rng.integers(array["ids"], size=shape)
            if array["name"] != "y":
                values *= np.arange(shape[1]) < rng.integers(2, shape[1], (samples, 1))
                values[0], values[1, :2] = 0, 0
        elif array["name"] == "y" and summary["loss"] != "mean_squared_error":
            values = rng.dirichlet(np.ones(shape[-1] + 1), shape[:-1])[..., 1:].astype(np.float32)
        else:
            values = rng.normal(size=shape).astype(np.float32)
        is_sequence = len(shape) > (2 if array["ids"] is None else 1)
        data[array["name"]] = values.swapaxes(0, 1) if is_sequence and not summary["batch_first"] else values
    return data


def perturb(model):
    """Biases start as zeros, which would hide a misplaced one."""
    rng = np.random.default_rng(1)
    weights = model.get_weights()
    model.set_weights({name: w + rng.normal(0, 0.1, w.shape) for name, w in weights.items() if w.ndim == 1})
    return model


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def make_example_data(name, folder, samples):
    return import_file(EXAMPLE_FOLDER / "make_data.py").make(name, folder, samples)
