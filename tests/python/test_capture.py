import threading

import numpy as np
import pytest
import torch
import transformers
from networks import EXAMPLES, network, random_data
from torch import nn

import headwise
import headwise.torch
import headwise.transformers

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
    "albert": lambda: transformers.AlbertConfig(
        vocab_size=50, hidden_size=32, intermediate_size=16, num_hidden_layers=2, num_attention_heads=4
    ),
    "t5": lambda: transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=4),
}


def built(name, implementation="headwise", loader=transformers.AutoModel):
    torch.manual_seed(0)
    return loader.from_config(CONFIGS[name](), attn_implementation=implementation).eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_maps_are_eagers_for_each_sample(name):
    inputs = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2])}
    inputs |= {"decoder_input_ids": torch.randint(50, (2, 3))} if name == "t5" else {}
    eager = built(name, "eager")(**inputs, output_attentions=True)
    maps = (
        eager.encoder_attentions + eager.decoder_attentions + eager.cross_attentions
        if name == "t5"
        else eager.attentions
    )
    model = built(name)
    with headwise.capture(model) as seen:
        model(**{key: value.flip(0) for key, value in inputs.items()})
        model(**inputs)
    assert len(seen.layers) == len(maps)
    for layer, expected in enumerate(maps):
        np.testing.assert_allclose(seen.weights(layer, sample=1)[:, :5], expected[1, :, :5].detach(), atol=1e-6)
    assert seen.stats()[5]["first"] == pytest.approx(maps[1][0, 1, :, 0].mean().item(), abs=1e-6)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_silence_equals_zeroing_the_projection_in_every_step_of_generation():
    model, cut = (built("llama", name, transformers.AutoModelForCausalLM) for name in ("headwise", "eager"))
    cut.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    prompt, options = (
        torch.randint(50, (1, 6)),
        {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True},
    )
    with headwise.capture(model, silence=[(1, 2)]) as seen:
        silenced = model.generate(prompt, **options).logits
    torch.testing.assert_close(silenced, cut.generate(prompt, **options).logits)
    assert seen.weights(1).shape == (4, 6, 6)
    assert not torch.allclose(silenced[0], model.generate(prompt, **options).logits[0])


def test_a_silenced_head_gets_no_gradient():
    layer = headwise.torch.convert(nn.TransformerEncoderLayer(8, 2, 4, 0.0))
    with headwise.capture(layer, silence=[(0, 1)]) as seen:
        layer(torch.randn(5, 1, 8)).square()[..., 0].sum().backward()
    by_head = layer.self_attn.in_proj_weight.grad.view(3, 2, -1).abs().sum((0, 2))
    assert (by_head[0] > 0, by_head[1] == 0, seen.layers) == (True, True, ["self_attn"])


def test_keras_and_plain_calls():
    import keras

    import headwise.keras

    x = keras.Input((5, 8))
    model = keras.Model(x, headwise.keras.MultiHeadAttention(2, 4)(x, x, return_attention_scores=True))
    with headwise.capture(model) as seen:
        for _ in range(2):
            scores = model(np.arange(40.0).reshape(1, 5, 8) / 20)[1]
    assert len(seen.layers) == 1
    np.testing.assert_allclose(seen.weights(0), scores[0].detach(), atol=1e-6)
    with headwise.capture(None, silence=[(1, 0)]) as seen:
        outputs = [headwise.attention(*[np.ones((3, 2))] * 3, causal=True) for _ in range(2)]
    assert (outputs[0].sum(), outputs[1].sum(), seen.weights(1)[0, 1].tolist()) == (6, 0, [0.5, 0.5, 0])


def test_our_layer_with_a_cache():
    layer, cut = (headwise.MultiHeadAttention(8, 2, rotary="halves", seed=1) for _ in range(2))
    cut.set_weights({"output_weight": cut.get_weights()["output_weight"] * (np.arange(8) >= 4)[:, None]})
    x, cache = np.random.default_rng(0).normal(size=(5, 8)), headwise.KVCache()
    with headwise.capture(layer, silence=[(0, 0)]) as seen:
        layer(x[:2], cache=cache, causal=True)
        output, weights = layer(x[2:], cache=cache, causal=True, return_weights=True)
        with pytest.raises(ValueError, match="no gradients with heads silenced"):
            layer.vjp(x[:1])
    np.testing.assert_allclose(output, cut(x, causal=True)[2:], atol=1e-6)
    np.testing.assert_allclose(seen.weights(0), weights, atol=1e-6)


def test_our_model():
    model, cut = (
        headwise.Model(network("Embedding(9, 4, true) MultiHeadAttention(2, window=2) Dense(3)", "(5,)"))
        for _ in range(2)
    )
    weights = model.get_weights()
    name = "multi_head_attention_1.0.{}_weight"
    cut.set_weights({name.format("output"): weights[name.format("output")] * [[1], [1], [0], [0]]})
    x = np.array([[1, 1, 1, 1, 1], [3, 0, 5, 2, 0]])
    with headwise.capture(model, silence=[(0, 1)]) as seen:
        silenced = model.predict(x)
    assert (silenced == cut.predict(x)).all() and (silenced != model.predict(x)).any()
    q, k = (
        (weights["embedding_1.0.table"][x[1, :4]] @ weights[name.format(p)]).reshape(4, 2, 2).swapaxes(0, 1)
        for p in ("query", "key")
    )
    np.testing.assert_allclose(
        seen.weights(0, sample=1), headwise.attention_weights(q, k, window=(1, 1), mask=x[1, :4] != 0), atol=1e-6
    )
    translator = headwise.Model(EXAMPLES["translator"])
    with headwise.capture(translator) as seen:
        translator.evaluate(random_data(translator, 3))
    assert len(seen.stats(sample=2)) == 24


def test_other_threads_are_left_alone():
    q, outputs = np.ones((1, 2, 2)), []
    with headwise.capture(None, silence=[(0, 0)]):
        thread = threading.Thread(target=lambda: outputs.append(headwise.attention(q, q, q)))
        thread.start()
        thread.join()
        outputs.append(headwise.attention(q, q, q))
    assert [output.sum() for output in outputs] == [4, 0]


@pytest.mark.parametrize(
    ("implementation", "silence", "message"),
    [
        ("sdpa", [], "no attention ran through Headwise"),
        ("sdpa", [(0, 0)], "no attention ran through Headwise"),
        ("headwise", [(2, 0)], "names layer 2, but only 2 ran"),
        ("headwise", [(1, 4)], "head 4 of layer 1, which has 4 heads"),
        ("headwise", (1, 2), "expected pairs"),
    ],
)
def test_an_ablation_that_cannot_happen_is_an_error(implementation, silence, message):
    model = built("llama", implementation)
    with pytest.raises(ValueError, match=message):
        with headwise.capture(model, silence) as seen:
            model(torch.ones(1, 3, dtype=int))
        seen.stats()
