import copy
import pickle

import numpy as np
import pytest
import torch
from support import error
from transformers import LlamaConfig
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb, create_sinusoidal_positions
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

import headwise
from headwise import KVCache, MultiHeadAttention


@pytest.mark.parametrize("arguments", [{}, {"bias": False}, {"kdim": 10, "vdim": 6}])
def test_from_torch_matches_outputs_weights_and_gradients(arguments):
    stock = torch.nn.MultiheadAttention(24, 4, batch_first=True, **arguments)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    layer = MultiHeadAttention.from_torch(stock.state_dict(), 4)
    inputs = [torch.randn(2, *shape, requires_grad=True) for shape in ((7, 24), (9, stock.kdim), (9, stock.vdim))]
    expected = stock(*inputs, average_attn_weights=False)
    output, weights = layer(*inputs, return_weights=True)
    torch.testing.assert_close((output, weights), expected)

    upstream = torch.randn_like(output)
    expected[0].backward(upstream)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, upstream), [x.grad for x in inputs])
    gradients = layer.vjp(*(x.detach().numpy() for x in inputs))[1](upstream.numpy())
    as_weights = MultiHeadAttention.from_torch({name: x.grad for name, x in stock.named_parameters()}, 4).get_weights()
    for name, gradient in as_weights.items():
        np.testing.assert_allclose(gradients[name], gradient, atol=1e-5)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 32, 80), (32, 8, 128), (48, 1, 128)])
def test_granite_shaped_heads_with_rotary_positions_and_a_cache_match_transformers(heads, kv_heads, size):
    config = LlamaConfig(
        hidden_size=96,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size,
        attn_implementation="sdpa",
    )
    stock = LlamaAttention(config, 0).requires_grad_(False)
    x = torch.randn(2, 12, 96)
    expected = stock(x, LlamaRotaryEmbedding(config)(x, torch.arange(12)[None]), None)[0]
    layer = MultiHeadAttention.from_torch(stock.state_dict(), heads, rotary="halves")
    assert (layer.kv_heads, layer.key_dim) == (kv_heads, size)
    assert error(layer(x, causal=True), expected) < 5e-6
    cache = KVCache()
    assert (
        error(torch.cat([layer(part, cache=cache, causal=True) for part in x.split([9, 1, 2], 1)], 1), expected) < 5e-6
    )
    cache.truncate(10)
    assert error(layer(x[:, 10:], cache=cache, causal=True), expected[:, 10:]) < 5e-6
    assert len(cache) == 12


def test_adjacent_partial_rotary_positions_match_gptj():
    layer = MultiHeadAttention(16, 2, rotary="adjacent", rotary_dim=4, use_bias=False, seed=0)
    weights = {name: torch.from_numpy(array) for name, array in layer.get_weights().items()}
    x = torch.randn(1, 9, 16)
    q, k, v = ((x @ weights[f"{name}_weight"]).view(1, 9, 2, 8) for name in ("query", "key", "value"))
    sin, cos = create_sinusoidal_positions(9, 4)[None].chunk(2, -1)
    q, k = (torch.cat([apply_rotary_pos_emb(t[..., :4], sin, cos), t[..., 4:]], -1) for t in (q, k))
    attended = headwise.attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)
    assert error(layer(x), attended.flatten(2) @ weights["output_weight"]) < 5e-6


def test_results_follow_the_inputs_kind_type_and_rank():
    layer = MultiHeadAttention(8, 2, key_dim=5, value_dim=3, output_dim=6, seed=0)
    x = torch.randn(4, 3, 2, 8).transpose(0, 1)
    expected = layer(x.contiguous())
    assert torch.equal(layer(x), expected)
    assert np.array_equal(layer(x[0, 0].numpy()), expected[0, 0])
    assert layer(x.bfloat16()).dtype == torch.bfloat16
    assert error(layer(x.double().numpy()), expected) < 1e-6
    assert layer(x[:, :, :0]).shape == (3, 4, 0, 6)


def test_dropout_applies_only_in_training_and_a_layer_pickles():
    layer = MultiHeadAttention(8, 2, dropout=0.5, rotary="halves")
    twin = pickle.loads(pickle.dumps(layer))
    x = torch.randn(9, 8)
    assert torch.equal(layer(x), twin(x))
    assert torch.equal(layer(x, training=True, seed=1), twin(x, training=True, seed=1))
    assert not torch.equal(layer(x, training=True), layer(x))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda layer: MultiHeadAttention(10, 3), "num_heads is 3"),
        (lambda layer: MultiHeadAttention(8, 0), "num_heads is 0"),
        (lambda layer: MultiHeadAttention(8, 4, kv_heads=3), "kv_heads is 3"),
        (lambda layer: MultiHeadAttention(8, 2, rotary="halves", rotary_dim=3), "rotary width is 3"),
        (lambda layer: MultiHeadAttention(2**40, 2), "embed_dim"),
        (lambda layer: layer(np.zeros((3, 7))), "x has shape"),
        (lambda layer: layer(np.zeros((2, 3, 8)), np.zeros((3, 3, 8))), "context"),
        (lambda layer: layer(np.zeros((3, 8)), casual=True), "casual is not an option"),
        (lambda layer: layer(np.zeros((3, 8)), cache={}), "cache"),
        (lambda layer: layer.set_weights({"query_weight": np.zeros((8, 7))}), "query_weight has shape"),
        (lambda layer: MultiHeadAttention.from_torch({"weight": np.zeros(1)}, 2), "keys that are not"),
        (lambda layer: MultiHeadAttention.from_torch(torch.nn.MultiheadAttention(8, 2).state_dict(), 3), "num_heads"),
        (
            lambda layer: MultiHeadAttention.from_torch(
                torch.nn.MultiheadAttention(8, 2, add_bias_kv=True).state_dict(), 2
            ),
            "add_bias_kv",
        ),
    ],
)
def test_a_wrong_argument_is_named(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action(MultiHeadAttention(8, 2))


@pytest.mark.parametrize("kind", [None, "q8_0", "q4_0"])
def test_a_cache_is_reserved_copied_and_reordered(kind):
    layer = MultiHeadAttention(16, 4, key_dim=32, kv_heads=2, rotary="halves", seed=0)
    x, order = torch.randn(3, 40, 16), [2, 0, 2, 1]
    cache = KVCache(kind)
    cache.reserve(9)
    layer(x[:, :8], cache=cache, causal=True)
    cache.reserve(20)
    prefix = copy.deepcopy(cache)
    cache.reorder(torch.tensor(order))
    steps = torch.cat([layer(x[order, index, None], cache=cache, causal=True) for index in range(8, 40)], 1)
    assert (len(cache), len(prefix), prefix.kind) == (40, 8, kind)
    torch.testing.assert_close(steps, layer(x[:, 8:], cache=prefix, causal=True)[order])
    loss = error(steps, layer(x, causal=True)[order, 8:])
    assert {None: loss < 1e-6, "q8_0": 1e-4 < loss < 1e-2, "q4_0": 1e-2 < loss < 0.15}[kind]


def test_a_reordered_cache_still_knows_its_context():
    layer, cache = MultiHeadAttention(8, 2, seed=0), KVCache()
    x, context = torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    expected = layer(x, context, cache=cache)
    cache.reorder([1, 0])
    torch.testing.assert_close(layer(x.flip(0), context.flip(0), cache=cache), expected.flip(0))
    with pytest.raises(ValueError, match="context is not the one"):
        layer(x, context, cache=cache)
    with pytest.raises(ValueError, match="entries holds 2"):
        cache.reorder([0, 2])
    with pytest.raises(ValueError, match="the layer has key_dim 4"):
        layer(x, cache=KVCache("q8_0"))


def pickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(("kind", "dtype"), [(None, "f4"), (None, "f8"), ("q8_0", "f4"), ("q4_0", "f8")])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_a_cache_is_copied_and_pickled_with_its_layer_or_alone(batch, kind, dtype, duplicate):
    def build(seed):
        return MultiHeadAttention(16, 4, key_dim=32, value_dim=64, kv_heads=2, rotary="halves", dtype=dtype, seed=seed)

    layer, cache, x = build(0), KVCache(kind), torch.randn(*batch, 12, 16)
    layer(x[..., :7, :], cache=cache, causal=True)
    pairs = [duplicate((layer, cache)), duplicate((cache, layer))[::-1], (layer, duplicate(cache))]
    pairs += [(build(0), duplicate(duplicate(cache))), (build(0), duplicate(cache).copy())]
    with pytest.raises(ValueError, match="filled by another layer"):
        build(1)(x, cache=pairs[0][1])
    expected = layer(x[..., 7:, :], cache=cache, causal=True)
    for its_layer, twin in pairs:
        assert (len(twin), twin.kind) == (7, kind)
        assert torch.equal(its_layer(x[..., 7:, :], cache=twin, causal=True), expected)
        with pytest.raises(ValueError, match="filled by another layer"):
            build(0)(x, cache=twin)


def test_a_pickled_cache_follows_new_weights_and_knows_its_context():
    layer, cache = MultiHeadAttention(8, 2, seed=0), pickled(KVCache())
    x, context = torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    layer(x, context, cache=cache)
    stale = pickled(cache)
    layer.set_weights({"key_weight": np.eye(8)})
    with pytest.raises(ValueError, match="other weights"):
        layer(x, cache=stale)
    stale.truncate(0)
    expected = layer(x, context, cache=stale)
    for arguments in ((x,), (x, context)):
        assert torch.equal(layer(*arguments, cache=pickled(stale)), expected)
    with pytest.raises(ValueError, match="context is not the one"):
        layer(x, context + 1, cache=pickled(stale))


def test_a_pickled_cache_holds_only_its_tokens():
    layer, x, files = MultiHeadAttention(8, 2, seed=0), torch.randn(40, 8), []
    for rest in (x[3:], -x[3:]):
        cache = KVCache()
        cache.reserve(1000)
        layer(torch.cat([x[:3], rest]), cache=cache)
        cache.truncate(3)
        files.append(pickle.dumps(cache))
    assert files[0] == files[1]
    assert len(files[0]) < 600


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": ((2, 3, 4), bytes(95))}, "95 bytes for the shape"),
        ({"keys": ((24,), bytes(96))}, "96 bytes for the shape"),
        ({"values": ((2, 2, 4), bytes(64))}, "do not fit each other"),
        ({"context": [1, 2]}, "do not fit each other"),
        ({"keys": ((2, 3, 2), bytes(48))}, "filled by another layer"),
    ],
)
def test_a_damaged_cache_is_refused(change, message):
    layer, cache, x = MultiHeadAttention(8, 2), KVCache(), torch.randn(3, 8)
    layer(x, cache=cache)
    state = cache.__getstate__()
    state["tokens"] |= change
    with pytest.raises(ValueError, match=message):
        cache.__setstate__(state)
        layer(x, cache=cache)
