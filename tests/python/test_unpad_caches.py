"""An unpadded model that fills a cache, as `generate` does, and whole encoder-decoders."""

import copy

import pytest
import torch
import transformers as hf
from model_checks import assert_close
from test_unpad import NARROW, TOKENS, assert_same_gradients, batch, span, tokens_seen, twins

import headwise
from headwise.transformers import Cache, unpad

pytestmark = pytest.mark.usefixtures("free_calls")
STEPS = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def assert_same_steps(models, inputs, make_cache=None):
    results = [x.generate(**inputs, **STEPS, **{"past_key_values": make_cache()} if make_cache else {}) for x in models]
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(*(torch.stack(x.logits) for x in results))
    assert type(results[0].past_key_values) is type(results[1].past_key_values)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gpt_oss", "bloom"])
def test_generate_does_no_work_on_the_padding_of_its_prompts(name):
    models, inputs = twins(hf.AutoModelForCausalLM, name, use_cache=True), batch("left")
    seen = tokens_seen(models[0])
    assert_same_steps(models, inputs)
    assert seen == [15, 12, 5, 3, 3, 3]
    assert_same_steps(models, inputs | {"num_beams": 2})
    assert_same_steps(models, inputs, hf.DynamicCache)
    assert_same_steps(models, inputs, lambda: Cache(models[0].config))
    if name != "bloom":
        models[1].set_attn_implementation("headwise")  # Under eager, a token that sees no key reads them all.
    for padding in ("right", "scattered"):
        assert_same_steps(models, batch(padding))


@pytest.mark.parametrize("padding", ["left", "right", "scattered"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_loop_of_ones_own_goes_on_from_the_returned_cache(name, padding):
    models, inputs = twins(hf.AutoModelForCausalLM, name, use_cache=True), batch(padding)
    seen, caches = tokens_seen(models[0]), [model(**inputs).past_key_values for model in models]
    assert sum(seen) == span(inputs["attention_mask"])
    assert [(type(x), x.keys.shape) for x in caches[0].layers] == [(type(x), x.keys.shape) for x in caches[1].layers]
    tokens, mask = torch.randint(5, 90, (3, 2)), torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    assert_close(*(model(tokens, mask, past_key_values=x).logits for model, x in zip(models, caches, strict=True)))
    mask = torch.cat([mask, torch.tensor([[0, 1]] * 3)], 1)
    with pytest.warns(UserWarning, match="continues from a cache"):
        actual = models[0](tokens, mask, past_key_values=caches[0]).logits
    assert_close(actual, models[1](tokens, mask, past_key_values=caches[1]).logits)


@torch.no_grad()
def test_a_quantized_cache_gets_the_rounded_keys_of_the_prompts():
    config = hf.LlamaConfig(**NARROW, head_dim=32)
    ours, inputs = unpad(hf.LlamaModel(config).eval()), batch("left")
    exact, rounded = Cache(config), Cache(config, "q8_0")
    for cache in (exact, rounded):
        ours(**inputs, past_key_values=cache)
    assert torch.equal(rounded.layers[1].keys, headwise.quantize(exact.layers[1].keys, "q8_0").data)


@pytest.mark.parametrize("kind", ["static", "hybrid"])
def test_a_cache_of_another_kind_is_filled_from_the_whole_batch(kind):
    if kind == "static":
        models, extra = twins(hf.AutoModelForCausalLM, "llama", use_cache=True), {"cache_implementation": "static"}
    else:
        stock = hf.Lfm2ForCausalLM(hf.Lfm2Config(**NARROW, **TOKENS, num_key_value_heads=2, full_attn_idxs=[1])).eval()
        models, extra = (unpad(copy.deepcopy(stock)), stock), {}
    with pytest.warns(UserWarning, match="runs this call on its padding too"):
        assert_same_steps(models, batch("left") | extra)


@pytest.mark.parametrize("targets", [7, 16])
@pytest.mark.parametrize("masks_targets", [False, True])
def test_an_encoder_decoder_trains_without_the_padding_of_either_side(targets, masks_targets):
    models, inputs = twins(hf.AutoModelForSeq2SeqLM, "t5", use_cache=True), batch()
    real = torch.arange(targets) < torch.tensor([[3], [targets], [5]])
    inputs["labels"] = torch.randint(5, 90, real.shape).where(real, -100)
    inputs |= {"decoder_attention_mask": real.long()} if masks_targets else {}
    encoded, decoded, keys = tokens_seen(models[0].encoder), tokens_seen(models[0].decoder), []
    cross = models[0].decoder.block[0].layer[1].EncDecAttention.k
    cross.register_forward_pre_hook(lambda _, given: keys.append(given[0].shape[:-1].numel()))
    actual, expected = (model(**inputs) for model in models)
    assert (sum(encoded), sum(keys), sum(decoded)) == (23, 22, real.sum() if masks_targets else real.numel())
    shown = real if masks_targets else slice(None)
    assert_close(actual.logits[shown], expected.logits[shown])
    assert_close(actual.loss, expected.loss)
    (actual.loss + expected.loss).backward()
    assert_same_gradients(*models)


@torch.no_grad()
def test_a_decoder_reads_the_padding_of_an_empty_row_as_in_the_stock_model():
    sizes = {f"{x}_{size}": 2 for x in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
    stock = hf.MvpModel(hf.MvpConfig(vocab_size=100, d_model=16, init_std=0.2, **sizes)).eval()
    ours, inputs = unpad(copy.deepcopy(stock)), batch("an empty row") | {"decoder_input_ids": torch.full((3, 4), 7)}
    with pytest.warns(UserWarning, match="a row has no real token"):
        assert_close(ours(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_generates(beams):
    models = twins(hf.AutoModelForSeq2SeqLM, "t5", use_cache=True)
    seen = tokens_seen(models[0])
    assert_same_steps(models, batch() | {"num_beams": beams})
    assert seen == [16, 5, 2]
    assert_same_steps(models, batch("left") | {"num_beams": beams})


@torch.no_grad()
def test_another_default_device_changes_nothing():
    (ours, stock), inputs = twins(hf.AutoModelForSequenceClassification, "llama", use_cache=True), batch("left")
    seen = tokens_seen(ours)
    with torch.device("meta"):
        actual = ours(**inputs).logits
    assert_close(actual, stock(**inputs).logits)
    assert seen == [15, 12, 5]
