import keras
import numpy as np
import pytest
import torch
from support import python, run_script

import headwise.keras

# Keras turns its tensors into arrays in a way that NumPy has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def visible(*shape):
    mask = torch.rand(shape) < 0.7
    mask.flatten(len(shape) - len(shape) // 2 if len(shape) > 3 else -1)[..., 0] = True
    return mask


@pytest.mark.parametrize(
    ("built", "shapes", "called"),
    [
        ({}, [(2, 5, 8), (2, 7, 6), (2, 7, 3)], dict),
        (
            {"value_dim": 3, "output_shape": (2, 4), "use_bias": False},
            [(2, 5, 8)] * 2,
            lambda: {"use_causal_mask": True},
        ),
        ({"use_gate": True, "sliding_window": 3}, [(2, 9, 8)] * 2, dict),
        ({"sliding_window": 2}, [(2, 5, 8), (2, 7, 8)], lambda: {"use_causal_mask": True}),
        ({}, [(3, 5, 8), (3, 7, 8)], lambda: {"attention_mask": visible(3, 5, 7).float(), "value_mask": visible(3, 7)}),
        ({}, [(3, 5, 8), (3, 7, 8)], lambda: {"attention_mask": visible(5, 7)}),
        ({}, [(2, 3, 4, 8), (2, 2, 5, 8)], lambda: {"attention_mask": visible(2, 3, 4, 2, 5)}),
        (
            {"attention_axes": 2},
            [(2, 3, 4, 8), (2, 3, 5, 8)],
            lambda: {"attention_mask": visible(2, 3, 4, 5) | (torch.arange(5) == 0)},
        ),
        ({"attention_axes": (1,)}, [(2, 3, 4, 8), (2, 5, 4, 8)], dict),
        ({"attention_axes": (1, 3)}, [(2, 3, 2, 4, 8), (2, 5, 2, 2, 8)], dict),
    ],
)
def test_it_matches_the_stock_layer(built, shapes, called, calls):
    inputs, arguments = [torch.randn(shape, requires_grad=True) for shape in shapes], called()
    stock, ours = (
        kind(3, 4, bias_initializer="normal", **built)
        for kind in (keras.layers.MultiHeadAttention, headwise.keras.MultiHeadAttention)
    )
    for layer in (stock, ours):
        layer.build(*shapes)
    ours.set_weights(stock.get_weights())
    results = [layer(*inputs, **arguments, return_attention_scores=True) for layer in (ours, stock)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output, _ in results))
    assert calls() == (1, 1, 1)
    assert torch.equal(ours(*inputs, **arguments), results[0][0])


def test_scores_are_before_dropout_which_follows_the_layers_seed():
    x = torch.randn(1, 9, 8)
    layers = [headwise.keras.MultiHeadAttention(2, 4, dropout=0.5, seed=3, kernel_initializer="ones") for _ in range(2)]
    output, scores = layers[0](x, x, training=True, return_attention_scores=True)
    torch.testing.assert_close(scores.sum(-1), torch.ones(1, 2, 9))
    assert torch.equal(output, layers[1](x, x, training=True))
    assert not torch.equal(output, layers[1](x, x, training=True))
    assert torch.equal(layers[0](x, x), layers[0](x, x))


def test_a_model_propagates_masks_trains_saves_and_loads(tmp_path, calls):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(10, 8, mask_zero=True)(tokens)
    attended = headwise.keras.MultiHeadAttention(2, 4, dropout=0.1, name="attention")(embedded, embedded)
    model = keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(attended)))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    x = np.random.default_rng(0).integers(1, 10, (32, 5))
    losses = model.fit(x, x.mean(1) / 5, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert calls()[1] == 15
    torch.testing.assert_close(model(np.pad(x, ((0, 0), (0, 3)))), model(x))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.get_layer("attention")) is headwise.keras.MultiHeadAttention
    assert loaded.get_layer("attention").get_config() == model.get_layer("attention").get_config()
    assert torch.equal(loaded(x), model(x))


def test_another_back_end_gets_the_stock_layer_and_one_warning():
    printed = run_script("""
        import warnings, numpy as np, keras, headwise.keras
        keras.backend.backend = lambda: "jax"
        x = np.ones((1, 3, 4), "float32")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            layer = headwise.keras.MultiHeadAttention(2, 2)
            shapes = {tuple(layer(x, x, use_causal_mask=True).shape) for _ in range(2)}
        print(shapes, sum(w.category is headwise.FallbackWarning for w in caught), headwise.call_counts()["forward"])
    """)
    assert printed == "{(1, 3, 4)} 1 0"


@pytest.mark.usefixtures("fresh_warnings")
def test_building_a_model_is_no_fallback(monkeypatch):
    monkeypatch.setenv("HEADWISE_STRICT", "1")

    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.attention = headwise.keras.MultiHeadAttention(2, 4)

        def call(self, x):
            return self.attention(x, x, use_causal_mask=True)

    assert Block()(keras.Input((5, 8))).shape == (None, 5, 8)


def test_a_missing_back_end_is_named_with_its_setting():
    result = python(
        "-c", "import sys; sys.modules['tensorflow'] = None; import headwise.keras", KERAS_BACKEND="tensorflow"
    )
    assert "set KERAS_BACKEND=torch" in result.stderr.splitlines()[-1]
