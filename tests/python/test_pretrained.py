"""Real models. `make test` runs the smallest, and `make test-models` the rest."""

import copy
import itertools
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from model_checks import assert_same_fine_tuning, assert_same_generation, assert_same_outputs, twins

import headwise
from headwise.torch import _dispatch

TEXTS = [
    "Attention lets every token look at all the others, however far apart they stand.",
    "Short one.",
    "The rain in Spain falls on",
]


def load(model_class, name):
    return twins(partial(model_class.from_pretrained, name))


def tokenized(name, side="right"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 6),
        pytest.param("google-bert/bert-base-uncased", 12, marks=pytest.mark.pretrained),
    ],
)
def test_encoders(name, layers):
    models, inputs = load(hf.AutoModel, name), tokenized(name)
    assert_same_outputs(models, inputs, layers, inputs["attention_mask"])


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("openai-community/gpt2", marks=pytest.mark.pretrained),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.pretrained),
    ],
)
@torch.no_grad()
def test_16_bit_products_keep_each_rows_accuracy(name, monkeypatch):
    seen, attend = [], _dispatch.attend
    model = load(hf.AutoModel, name)[0].float()
    tokens = hf.AutoTokenizer.from_pretrained(name)(" ".join(TEXTS * 14), return_tensors="pt").input_ids
    with monkeypatch.context() as patch:
        patch.setattr(_dispatch, "attend", lambda *arguments: seen.append(arguments[:4]) or attend(*arguments))
        model(tokens)
    assert seen
    for *inputs, options in seen:
        for dtype, allowed in ((torch.float16, 1e-3), (torch.bfloat16, 8e-3)):
            narrow = [x.to(dtype) for x in inputs]
            exact = headwise.attention(*(x.double() for x in narrow), causal=options.causal)
            errors = (headwise.attention(*narrow, causal=options.causal) - exact).norm(dim=-1) / exact.norm(dim=-1)
            assert errors.max() < allowed


@pytest.mark.parametrize(
    ("model_class", "name"),
    [
        (hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
        *(
            pytest.param(*case, marks=pytest.mark.pretrained)
            for case in (
                (hf.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"),
                (hf.AutoModelForMaskedLM, "google-bert/bert-base-uncased"),
                (hf.AutoModelForMaskedLM, "answerdotai/ModernBERT-base"),
                (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
            )
        ),
    ],
)
@torch.no_grad()
def test_unpad(model_class, name):
    padded, eager = (model.float() for model in load(model_class, name))
    ours = headwise.transformers.unpad(copy.deepcopy(padded))
    # In float32, ModernBERT's logits under eager are themselves 1e-3 from the exact ones, so only their norm can agree.
    exact = torch.float64 if "ModernBERT" in name else torch.float32
    for dtype, side in itertools.product({torch.float32, exact}, ("right", "left")):
        inputs = tokenized(name, side) | ({"use_cache": False} if ours.can_generate() else {})
        actual, expected, stock = (model.to(dtype)(**inputs)[0] for model in (ours, padded, eager))
        if actual.dim() == 3:
            expected, stock = (x * inputs["attention_mask"][..., None] for x in (expected, stock))
        assert (actual - stock).norm() < 1e-4 * stock.norm()
        if dtype == exact:
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.pretrained
@torch.no_grad()
def test_an_unpadded_model_gives_the_same_answers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    ours, stock = load(hf.AutoModelForQuestionAnswering, name)
    headwise.transformers.unpad(ours)
    # The first text has no answer, so all of its scores are low.
    questions, texts = ["Who painted the door?", "What can every token look at?"], [TEXTS[2], TEXTS[0]]
    inputs = hf.AutoTokenizer.from_pretrained(name)(questions, texts, padding=True, return_tensors="pt")
    actual, expected = (torch.stack(model(**inputs)[:2]) for model in (ours, stock))
    assert expected[:, 0].amax(-1).min() < 0
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))


@pytest.mark.pretrained
@torch.no_grad()
def test_unpad_takes_mpnet():
    name = "sentence-transformers/all-mpnet-base-v2"
    model, inputs = hf.AutoModel.from_pretrained(name), tokenized(name)
    expected = model(**inputs)[0] * inputs["attention_mask"][..., None]
    torch.testing.assert_close(headwise.transformers.unpad(model)(**inputs)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.pretrained),
    ],
)
def test_unpadded_fine_tuning(name):
    models = load(hf.AutoModelForSequenceClassification, name)
    headwise.transformers.unpad(models[0])
    assert_same_fine_tuning(models, tokenized(name) | {"labels": torch.tensor([0, 1, 0])}, 5e-5)


@pytest.mark.pretrained
def test_gpt2():
    models, inputs = (
        load(hf.AutoModelForCausalLM, "openai-community/gpt2"),
        tokenized("openai-community/gpt2", "left"),
    )
    assert_same_outputs(models, inputs, 12, inputs["attention_mask"])
    assert_same_generation(models, inputs, pad_token_id=50256)


@pytest.mark.pretrained
def test_t5():
    models, inputs = load(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"), tokenized("google-t5/t5-small")
    assert_same_outputs(models, inputs | {"decoder_input_ids": inputs["input_ids"][:, :4]}, 18)
    assert_same_generation(models, inputs)


@pytest.mark.pretrained
def test_vit():
    assert_same_outputs(
        load(hf.AutoModelForImageClassification, "google/vit-base-patch16-224"),
        {"pixel_values": torch.rand(2, 3, 224, 224)},
        12,
    )


@pytest.mark.pretrained
def test_whisper():
    models = load(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    tones = [torch.sin(torch.arange(16000 * seconds) * 0.05 * seconds).numpy() for seconds in (1, 3)]
    audio = dict(
        hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")(tones, sampling_rate=16000, return_tensors="pt")
    )
    assert_same_outputs(models, audio | {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]] * 2)}, 12)
    assert_same_generation(models, audio, language="en")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("model_class", "name"),
    [(hf.AutoModelForCausalLM, "distilbert/distilgpt2"), (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small")],
)
def test_fine_tuning(model_class, name):
    models, inputs = load(model_class, name), tokenized(name)
    assert_same_fine_tuning(
        models, inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}, 2e-5
    )


@pytest.mark.pretrained
def test_inspect_finds_the_previous_token_head_of_gpt2(cli):
    heads = json.loads(cli("inspect", "openai-community/gpt2", "--text", TEXTS[0], "--json").out)["heads"]
    best = max(heads, key=lambda head: head["previous"])
    assert (best["layer"], best["head"]) == (4, 11)


@pytest.mark.pretrained
@torch.no_grad()
def test_smollm2_on_our_caches():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load(hf.AutoModelForCausalLM, name)[0].float(), hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenized(name, "left") | {"max_new_tokens": 40, "do_sample": False}
    stock = model.generate(**inputs, past_key_values=hf.DynamicCache())
    assert torch.equal(model.generate(**inputs), stock)

    text = (Path(__file__).parents[2] / "docs/attention.md").read_text()
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :1024]
    caches = [headwise.transformers.Cache(model.config, kind) for kind in (None, "q8_0")]
    exact, rounded = (model(tokens, labels=tokens, past_key_values=cache).loss.exp() for cache in caches)
    assert abs(rounded / exact - 1) < 0.01
    sizes = [sum(x.keys.untyped_storage().nbytes() for x in cache.layers) for cache in caches]
    assert sizes[1] / sizes[0] < 0.27


@pytest.mark.pretrained
def test_gpt2_has_the_published_heads(cli):
    """docs/investigation.md gives the sources."""

    def leaders(rows, column, count, sign=1):
        return [f"{row['layer']}.{row['head']}" for row in sorted(rows, key=lambda row: -sign * row[column])[:count]]

    roles = json.loads(cli("heads", "openai-community/gpt2", "--json").out)
    assert leaders(roles, "previous", 1) == ["4.11"]
    assert {"5.5", "6.9"} < set(leaders(roles, "induction", 5))
    assert {"0.1", "3.0"} < set(leaders(roles, "duplicate", 3))
    sentence = "When {} and {} went to the store, {} gave a drink to"
    texts = ["--clean", sentence.format("Mary", "John", "John"), "--corrupt", sentence.format("Tom", "Paul", "Anne")]
    for method in ("exact", "attribution"):
        options = [*texts, "--answer", "Mary", "--against", "John", "--method", method, "--position", -1, "--json"]
        effects = json.loads(cli("patch", "openai-community/gpt2", *options).out)
        assert {"9.6", "9.9", "10.0"} < set(leaders(effects, "effect", 5))
        assert leaders(effects, "effect", 1, -1) == ["10.7"] and "11.10" in leaders(effects, "effect", 3, -1)
