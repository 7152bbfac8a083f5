import copy
import io
import itertools
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from model_checks import assert_close, assert_same_generation, padded_tokens, random_twins
from sweep.compare import build
from transformers.cache_utils import DynamicLayer

import headwise
from headwise.transformers import Cache
from headwise.transformers._cache import generation
from headwise.transformers._lazy_tensor import Blocks, LazyTensor

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES),
    "gemma2": hf.Gemma2Config(**SIZES, sliding_window=6),
    "gpt_oss": hf.GptOssConfig(**SIZES, sliding_window=6, num_local_experts=2, num_experts_per_tok=1),
}
LENGTH = {"max_new_tokens": 10, "min_new_tokens": 10}


def our_model(name):
    return random_twins(hf.AutoModelForCausalLM, CONFIGS[name])[0]


class RoundedCache(hf.DynamicCache):
    """The stock cache, quantized whole at each step. Kernels may round blocks otherwise than the same floats."""

    def __init__(self, config, kind):
        super().__init__(config=config)
        self.kinds = kind if isinstance(kind, tuple) else (kind, kind)

    def update(self, *states, **arguments):
        kept = super().update(*states, **arguments)
        return tuple(x if kind is None else self.in_blocks(x, kind) for x, kind in zip(kept, self.kinds, strict=True))

    def in_blocks(self, x, kind):
        quantized = headwise.quantize(x, kind)
        return LazyTensor(Blocks(quantized.data, kind), quantized.dequantize, x.shape, x.dtype, x.device)


@pytest.mark.parametrize("kind", [None, ("q8_0", "q4_0"), ("q4_0", None)])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_every_way_of_generating_gives_what_the_stock_cache_does(name, kind):
    model, inputs = our_model(name), padded_tokens("left")
    one = {"input_ids": inputs["input_ids"][:1].repeat(1, 2)}
    ways = [inputs, inputs | {"do_sample": True}, inputs | {"num_beams": 3}]
    ways += [one | {"prompt_lookup_num_tokens": 3}, one | {"assistant_model": our_model("llama")}]
    for way in ways:
        results = []
        for cache in (Cache, RoundedCache):
            torch.manual_seed(1)
            settings = LENGTH | {"output_logits": True, "return_dict_in_generate": True}
            results.append(model.generate(**way, **settings, past_key_values=cache(model.config, kind)))
        assert torch.equal(results[0].sequences, results[1].sequences)
        assert torch.equal(*(torch.stack(result.logits) for result in results))


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", ("q8_0", "q4_0"), (None, "q8_0"), ("q4_0", None)])
@torch.no_grad()
def test_a_quantized_cache_stands_for_its_dequantized_numbers(kind):
    """With one layer, since in a second a last bit could change which integer a key is rounded to."""
    model = random_twins(hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES | {"num_hidden_layers": 1}))[0]
    tokens = torch.randint(5, 90, (2, 9))
    floats = RoundedCache(model.config, kind)
    floats.in_blocks = lambda x, kind: headwise.quantize(x, kind).dequantize()
    assert_close(*(model(tokens, past_key_values=cache).logits for cache in (Cache(model.config, kind), floats)))


@pytest.mark.parametrize("kind", [None, "q8_0", (None, "q4_0")])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_prefix_is_reused(kind, duplicate):
    model, tokens = our_model("gemma2"), torch.randint(5, 90, (1, 20))
    prefix = Cache(model.config, kind)
    with torch.inference_mode():
        model(tokens[:, :11], past_key_values=prefix)
        model(tokens[:, 11:12], past_key_values=prefix)
    expected = model.generate(tokens, past_key_values=Cache(model.config, kind), **LENGTH)
    for cache in (duplicate(prefix), duplicate(prefix), prefix):
        assert torch.equal(model.generate(tokens, past_key_values=cache, **LENGTH), expected)


@pytest.mark.parametrize("kind", [None, "q8_0"])
@torch.no_grad()
def test_it_seldom_moves_and_a_sliding_layer_keeps_its_window(kind):
    cache, places = Cache(CONFIGS["gemma2"], kind), []
    for length in [1000] + [1] * 300:
        for layer in (0, 1):
            cache.update(*torch.randn(2, 1, 2, length, 32), layer)
        cache.layers[1].crop(-1)
        cache.update(*torch.randn(2, 1, 2, 1, 32), 1)
        places.append(cache.layers[1].keys.data_ptr())
        assert cache.layers[0].keys.untyped_storage().nbytes() < cache.layers[1].keys.nbytes / 10
    assert len(set(places)) <= 3
    assert cache.layers[1].keys.nbytes == 2 * 1300 * (128 if kind is None else 34)


@torch.no_grad()
def test_a_tensor_that_was_handed_out_never_changes():
    cache = Cache(CONFIGS["llama"])
    for _ in range(3):
        keys, _ = cache.update(*torch.randn(2, 1, 2, 4, 32), 0)
    kept, twin = keys.clone(), copy.copy(cache.layers[0])
    cache.layers[0].crop(-5)
    ours = cache.update(*torch.ones(2, 1, 2, 1, 32), 0)[0]
    twins = twin.update(*torch.zeros(2, 1, 2, 1, 32))[0]
    assert torch.equal(keys, kept) and torch.equal(twins[..., :12, :], kept)
    assert torch.equal(ours, torch.cat([kept[..., :7, :], torch.ones(1, 2, 1, 32)], -2))


def test_gradients_flow_through_the_exact_kind():
    model, tokens = our_model("gemma2"), torch.randint(5, 90, (2, 12))

    def gradients(cache):
        loss = sum(model(part, past_key_values=cache).logits.square().sum() for part in tokens.split(3, 1))
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradients(Cache(model.config)), gradients(hf.DynamicCache(config=model.config)))


def assert_compact(cache):
    for x in (x for layer in cache.layers for x in (layer.keys, layer.values)):
        assert x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes


def generated_cache(model, **arguments):
    torch.manual_seed(1)
    return model.generate(**arguments, **LENGTH, return_dict_in_generate=True).past_key_values


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_returns_the_stock_cache_with_compact_tensors(name):
    models, inputs = random_twins(hf.AutoModelForCausalLM, CONFIGS[name]), padded_tokens("right", 8)
    one = {"input_ids": inputs["input_ids"][:1].repeat(1, 2)}
    for way in (one, one | {"num_beams": 3}, one | {"prompt_lookup_num_tokens": 3}):
        ours, stock = (generated_cache(model, **way) for model in models)
        assert_compact(ours)
        assert (type(ours), vars(ours).keys()) == (type(stock), vars(stock).keys())
        for layer, expected in zip(ours.layers, stock.layers, strict=True):
            assert (type(layer), vars(layer).keys()) == (type(expected), vars(expected).keys())
            assert_close(torch.stack([layer.keys, layer.values]), torch.stack([expected.keys, expected.values]))
        assert b"headwise" not in pickle.dumps(ours)
        with torch.no_grad():
            ours.update(*torch.ones(2, len(ours.layers[1].keys), 2, 1, 32), 1)
        assert ours.layers[1].keys.is_contiguous()


def watch_caches(model, look):
    """Calls `look` with the cache after each step."""

    def hook(module, arguments, output):
        look(output.past_key_values)

    model.register_forward_hook(hook)


def test_generate_seldom_moves_the_stock_cache_of_our_models_and_their_assistants():
    (ours, eager), assistant = random_twins(hf.AutoModelForCausalLM, CONFIGS["gemma2"]), our_model("llama")
    tokens, seen = torch.randint(5, 90, (1, 9)), []
    for model in (ours, eager, assistant):
        watch_caches(model, lambda cache, model=model: seen.append((model, cache.layers[1], cache.layers[1].keys)))

    def copies(model, **arguments):
        seen.clear()
        model.generate(tokens, **LENGTH, **arguments)
        assert {type(layer) for _, layer, _ in seen} == {DynamicLayer}
        return len({keys.data_ptr() for _, _, keys in seen})

    assert copies(ours) == 2
    assert copies(eager) == copies(ours, past_key_values=hf.DynamicCache(config=ours.config)) == 10
    seen.clear()
    eager.generate(tokens, assistant_model=assistant, **LENGTH)
    drafts = [keys for owner, _, keys in seen if owner is assistant]
    assert len(drafts) > 5 and not any(keys.is_contiguous() for keys in drafts[1:])


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cache_that_starts_to_grow_in_place_midway_gives_the_same_bits(name, beams, monkeypatch):
    model, inputs, results, grown = our_model(name), padded_tokens("left"), [], []
    update = generation.Growth.update
    monkeypatch.setattr(generation.Growth, "update", lambda *x, **named: grown.append(1) or update(*x, **named))
    token_bytes, prompt = len(inputs["input_ids"]) * beams * 2 * 32 * 4, inputs["input_ids"].shape[1]
    for least in (1 << 30, (prompt + 4) * token_bytes):
        monkeypatch.setattr(generation, "LEAST_GROWN_BYTES", least)
        results.append(
            model.generate(**inputs, **LENGTH, num_beams=beams, output_logits=True, return_dict_in_generate=True)
        )
    assert len(grown) == (10 if name == "llama" else 5)  # The last five steps, in each layer without a window.
    assert torch.equal(*(torch.stack(x.logits) for x in results))


def test_an_interrupted_generate_leaves_a_stock_cache_and_a_finished_one_nothing():
    model, tokens, caches = our_model("llama"), torch.randint(5, 90, (1, 9)), []
    watch_caches(model, lambda cache: caches.append(weakref.ref(cache.layers[0])))
    model.generate(tokens, **LENGTH)
    assert caches[0]() is None

    def interrupt(cache):
        caches.append(cache)
        if cache.get_seq_length() == 12:
            raise KeyboardInterrupt

    watch_caches(model, interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(tokens, **LENGTH)
    assert_compact(caches[-1])


def test_threads_that_generate_at_once_each_get_their_own_cache():
    model, prompts = our_model("gemma2"), torch.randint(5, 90, (2, 1, 9))
    expected = [generated_cache(model, input_ids=x).layers[1].keys for x in prompts]
    barrier = threading.Barrier(2, timeout=60)
    watch_caches(model, lambda cache: barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        for cache, keys in zip(pool.map(lambda x: generated_cache(model, input_ids=x), prompts), expected, strict=True):
            assert_compact(cache)
            assert_close(cache.layers[1].keys, keys)


@pytest.mark.parametrize("kind", [None, "q8_0"])
@torch.no_grad()
def test_our_cache_saves_only_its_tokens(kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, shape, **kind: x.new_full(shape, 77, **kind))
    cache = Cache(CONFIGS["gemma2"], kind)
    for length, layer in itertools.product((9, 1, 1), (0, 1)):
        cache.update(*torch.zeros(2, 1, 2, length, 32), layer)
    for layer in cache.layers:
        assert not layer.keys.is_contiguous() and not any(layer.keys.untyped_storage().tolist())
    torch.save(cache, file := io.BytesIO())
    for loaded in (pickle.loads(pickle.dumps(cache)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_compact(loaded)
        assert all(torch.equal(x.keys, y.keys) for x, y in zip(loaded.layers, cache.layers, strict=True))


@pytest.mark.parametrize("kind", ["stock", None, "q8_0"])
@pytest.mark.parametrize("interrupted", [0, 8])
@torch.no_grad()
def test_a_cache_whose_layers_differ_in_length_is_refused(kind, interrupted):
    model, tokens = our_model("llama"), torch.randint(5, 90, (1, 8))
    cache = hf.DynamicCache(config=model.config) if kind == "stock" else Cache(model.config, kind)
    if interrupted:
        model(tokens, past_key_values=cache)
    cache.update(*torch.randn(2, 1, 2, 3, 32), 0)
    with pytest.raises(ValueError, match=f"mask is for {interrupted + 11} keys, but this layer has {interrupted + 8}"):
        model(tokens, past_key_values=cache)


@pytest.mark.skipif(not hasattr(hf, "DoryConfig"), reason="this transformers has no Dory")
@pytest.mark.parametrize("mode", ["last_loop", "per_loop"])
def test_a_model_that_checks_or_copies_its_cache_layers(mode):
    sizes = SIZES | {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1}
    models = random_twins(hf.AutoModelForCausalLM, hf.DoryConfig(**sizes, recurrent_kv_cache_mode=mode))
    tokens = torch.randint(5, 90, (1, 5))
    assert_same_generation(models, {"input_ids": tokens})
    ours = models[0].generate(tokens, past_key_values=Cache(models[0].config), **LENGTH)
    assert torch.equal(ours, models[1].generate(tokens, **LENGTH))


@torch.no_grad()
def test_cross_attention_among_the_layers_stays_unquantized():
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"} | {"hidden_size": 128}
    config = hf.MllamaTextConfig(**sizes, cross_attention_layers=[1])
    model = build(hf.MllamaTextModel, config, "headwise")
    tokens, image, cache = torch.randint(5, 90, (1, 4)), torch.randn(1, 6, 128), Cache(config, "q8_0")
    model(tokens[:, :3], cross_attention_states=image, past_key_values=cache)
    step = model(tokens[:, 3:], past_key_values=cache)[0]
    assert [layer.keys.dtype for layer in cache.layers] == [torch.uint8, torch.float32]
    assert_close(step, model(tokens, cross_attention_states=image, past_key_values=Cache(config, "q8_0"))[0][:, 3:])


def test_an_encoder_decoders_cross_attention_stays_unquantized():
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=32, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, inputs = random_twins(hf.AutoModelForSeq2SeqLM, config)[0], padded_tokens("right")
    ours, expected = (
        generated_cache(model, **inputs, past_key_values=hf.EncoderDecoderCache(Cache(config, "q4_0"), cross))
        for cross in (Cache(config, "q4_0"), hf.DynamicCache())
    )
    assert ours.self_attention_cache.layers[0].keys.dtype == torch.uint8
    for part in ("self_attention_cache", "cross_attention_cache"):
        assert torch.equal(getattr(ours, part).layers[0].keys, getattr(expected, part).layers[0].keys)
    assert_compact(generated_cache(model, **inputs).self_attention_cache)


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    "read", [lambda cache: (cache.layers[0].keys, cache.layers[0].values), lambda cache: next(iter(cache))[:2]]
)
@torch.no_grad()
def test_any_model_that_reads_a_quantized_layer_gets_numbers(read):
    cache, states = Cache(CONFIGS["llama"], "q8_0"), torch.randn(2, 1, 2, 5, 32).bfloat16()
    cache.update(*states, 0)
    rounded = headwise.quantize(states, "q8_0")
    keys, values = types.FunctionType(read.__code__, {"__name__": "transformers_modules.someone.modeling_new"})(cache)
    assert (keys.shape, keys.dtype) == (states[0].shape, torch.bfloat16)
    assert torch.equal(torch.stack(read(cache)), rounded.data)
    with pytest.warns(headwise.FallbackWarning, match="dequantized whole"):
        assert torch.equal(keys, rounded.dequantize()[0].bfloat16())
    values[..., :5, :] = 1
    assert torch.equal(cache.update(*states, 0)[1], torch.cat([torch.ones_like(states[1]), states[1]], -2))


@torch.no_grad()
def test_a_step_on_our_cache_compiles_whole():
    model, tokens = our_model("gemma2"), torch.randint(5, 90, (1, 9))
    cache = Cache(model.config)
    model(tokens[:, :8], past_key_values=cache)
    step = torch.compile(model, fullgraph=True, backend="eager")(tokens[:, 8:], past_key_values=cache).logits
    assert_close(step, model(tokens).logits[:, 8:])
    assert cache.layers[1].keys.shape[2] == 9


@pytest.mark.usefixtures("fresh_warnings")
@torch.no_grad()
def test_other_attention_gets_the_numbers_with_a_warning():
    models, tokens = random_twins(hf.AutoModelForCausalLM, CONFIGS["llama"]), torch.randint(5, 90, (1, 9))
    ours = models[0](tokens, past_key_values=Cache(models[0].config, "q8_0"), output_attentions=True).logits
    with pytest.warns(headwise.FallbackWarning, match="dequantized whole"):
        assert_close(ours, models[1](tokens, past_key_values=Cache(models[1].config, "q8_0")).logits, 1e-3)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="kind is 'int8'"):
        Cache(CONFIGS["llama"], "int8")
    with pytest.raises(ValueError, match="sizes 80 and 80; expected multiples of 32"):
        Cache(CONFIGS["llama"], "q8_0").update(*torch.ones(2, 1, 1, 1, 80), 0)
    with pytest.raises(ValueError, match="kind is 'int8'"):
        Cache(CONFIGS["llama"], (None, "int8"))
    with pytest.raises(ValueError, match="expected one kind, or a pair for keys and values"):
        Cache(CONFIGS["llama"], ["q8_0"])


@pytest.mark.usefixtures("fresh_warnings")
@torch.no_grad()
def test_keys_and_values_each_have_their_own_kind():
    cache, keys, values = Cache(CONFIGS["llama"], [None, "q4_0"]), torch.randn(1, 2, 5, 80), torch.randn(1, 2, 5, 32)
    cache.update(keys, values, 0)
    layer, rounded = cache.layers[0], headwise.quantize(values, "q4_0")
    assert (cache.kind, Cache(CONFIGS["llama"], (None, None)).kind) == ((None, "q4_0"), None)
    assert torch.equal(layer.keys, keys) and torch.equal(layer.values, rounded.data)
    with pytest.warns(headwise.FallbackWarning, match="dequantized whole"):
        layer.unquantize()
    assert torch.equal(layer.keys, keys) and torch.equal(layer.values, rounded.dequantize())


def generate_batch(model, prompts):
    settings = hf.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = hf.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16)
    results = model.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.usefixtures("known_memory")
@pytest.mark.parametrize("name", CONFIGS)
def test_continuous_batching_reads_the_pages_where_they_lie(name, monkeypatch):
    ours, eager = random_twins(hf.AutoModelForCausalLM, CONFIGS[name])
    prompts = [torch.randint(5, 90, (length,)).tolist() for length in (25, 1, 9, 4)]
    prompts.append([*prompts[0][:17], 7])
    expected = [eager.generate(torch.tensor([x]), max_new_tokens=10, eos_token_id=-1)[0, len(x) :] for x in prompts]
    monkeypatch.setattr("headwise.transformers._lazy_tensor.LazyTensor.dense", None)
    before = headwise.call_counts()["forward"]
    assert generate_batch(ours, prompts) == [x.tolist() for x in expected]
    assert headwise.call_counts()["forward"] - before >= 20


@pytest.mark.usefixtures("known_memory")
def test_continuous_batching_without_kernels_stays_with_transformers(monkeypatch, calls):
    model, prompts = our_model("llama"), [[5, 6, 7], [8]]
    expected = generate_batch(model, prompts)
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", "1")
    calls()
    assert generate_batch(model, prompts) == expected
    assert calls()[0] == 0
    assert model.config._attn_implementation == "headwise"
