import sys

import pytest
import torch
import transformers as hf
from model_checks import (
    assert_close,
    assert_same_fine_tuning,
    assert_same_generation,
    assert_same_outputs,
    padded_tokens,
    random_twins,
)
from support import qkv, run_script
from transformers import masking_utils

import headwise

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SMALL | TOKENS | {"num_key_value_heads": 2, "intermediate_size": 48}
DECODERS = {
    "gpt2": hf.GPT2Config(**SMALL, **TOKENS, scale_attn_by_inverse_layer_idx=True),
    "bigcode": hf.GPTBigCodeConfig(**SMALL, **TOKENS),
    "llama": hf.LlamaConfig(**GROUPED),
    "granite": hf.GraniteConfig(**GROUPED, attention_multiplier=0.1),
    "mistral": hf.MistralConfig(**GROUPED, sliding_window=6),
    "gemma2": hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=6, attn_logit_softcapping=0.5),
    "gpt_oss": hf.GptOssConfig(**GROUPED, head_dim=8, sliding_window=6, num_local_experts=2, num_experts_per_tok=1),
}
ENCODERS = {
    "bert": hf.BertConfig(**SMALL, intermediate_size=48),
    "modernbert": hf.ModernBertConfig(
        **SMALL, **TOKENS, intermediate_size=48, local_attention=6, cls_token_id=1, sep_token_id=2
    ),
}
T5 = hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0)


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_match_eager(name):
    models = random_twins(hf.AutoModelForCausalLM, DECODERS[name])
    for side in ("right", "left"):
        inputs = padded_tokens(side)
        assert_same_outputs(models, inputs, 2, inputs["attention_mask"])
    positions = torch.cat([torch.arange(9), torch.arange(11)])[None]
    assert_same_outputs(models, {"input_ids": inputs["input_ids"], "position_ids": positions, "use_cache": False}, 2)
    for cache in ("dynamic", "static"):
        assert_same_generation(models, inputs, cache_implementation=cache)
        assert_same_generation(models, {"input_ids": inputs["input_ids"][:1]}, cache_implementation=cache)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_several_new_tokens_on_a_cache_match_eager(name):
    tokens = torch.randint(5, 90, (2, 20))
    models = random_twins(hf.AutoModelForCausalLM, DECODERS[name])
    assert_close(
        *(model(tokens[:, 13:], past_key_values=model(tokens[:, :13]).past_key_values).logits for model in models)
    )


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_match_eager(name):
    models = random_twins(hf.AutoModel, ENCODERS[name])
    inputs = padded_tokens("right")
    assert_same_outputs(models, inputs, 2, inputs["attention_mask"])
    assert_same_outputs(models, {"input_ids": inputs["input_ids"]}, 2)


def test_t5_matches_eager():
    models = random_twins(hf.AutoModelForSeq2SeqLM, T5)
    inputs = padded_tokens("right")
    assert_same_outputs(models, inputs | {"decoder_input_ids": inputs["input_ids"][:, :7]}, 6)
    assert_same_generation(models, inputs)


def test_t5_is_switched_on_and_off_after_loading(calls):
    model, tokens = random_twins(hf.AutoModelForSeq2SeqLM, T5)[1], torch.randint(5, 90, (1, 7))
    for name, expected in (("headwise", 6), ("eager", 0)):
        model.set_attn_implementation(name)
        model(tokens, decoder_input_ids=tokens)
        assert calls()[0] == expected


def test_vit_and_whisper_match_eager():
    vit = hf.ViTConfig(**SMALL, intermediate_size=48, image_size=32, patch_size=8)
    assert_same_outputs(random_twins(hf.AutoModel, vit), {"pixel_values": torch.randn(2, 3, 32, 32)}, 2)
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    }
    whisper = hf.WhisperConfig(
        **sizes,
        **TOKENS,
        vocab_size=100,
        d_model=32,
        max_source_positions=25,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    models = random_twins(hf.AutoModelForSpeechSeq2Seq, whisper)
    audio = {"input_features": torch.randn(2, 80, 50)}
    assert_same_outputs(models, audio | {"decoder_input_ids": torch.randint(5, 90, (2, 6))}, 6)
    assert_same_generation(models, audio)


@pytest.mark.parametrize("name", ["gpt2", "bigcode", "gemma2", "gpt_oss", "t5"])
def test_output_attentions_returns_eagers_maps(name, calls):
    inputs = padded_tokens("right")
    if name == "t5":
        models, inputs["decoder_input_ids"] = (random_twins(hf.AutoModelForSeq2SeqLM, T5), inputs["input_ids"][:, :7])
    else:
        models = random_twins(hf.AutoModelForCausalLM, DECODERS[name])
    models[0](**inputs)
    assert calls()[2] == 0
    ours, eager = (model(**inputs, output_attentions=True) for model in models)
    fields = [field for field in eager if field.endswith("attentions") and eager[field]]
    assert calls()[2] == 2 * len(fields) > 0
    for field in fields:
        visible = slice(None) if name == "t5" else 0  # Padding beyond a window sees nothing, where eager is uniform.
        assert_close(torch.stack(ours[field])[:, visible], torch.stack(eager[field])[:, visible])


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "t5"])
def test_fine_tuning_follows_eagers_loss(name):
    models = (
        random_twins(hf.AutoModelForSeq2SeqLM, T5)
        if name == "t5"
        else random_twins(hf.AutoModelForCausalLM, DECODERS[name])
    )
    inputs = padded_tokens("right")
    assert_same_fine_tuning(
        models, inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}, 3e-3
    )


def test_checkpointed_training_replays_attention_dropout():
    model = random_twins(hf.AutoModelForCausalLM, hf.LlamaConfig(**GROUPED, attention_dropout=0.5, use_cache=False))[
        0
    ].train()
    inputs = padded_tokens("left")
    gradients = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        gradients.append(torch.autograd.grad(model(**inputs).logits.sum(), model.model.embed_tokens.weight)[0])
        model.gradient_checkpointing_enable()
    assert torch.equal(gradients[0], gradients[2])
    assert not torch.equal(gradients[0], gradients[1])


def test_a_model_compiles_whole():
    ours, eager = random_twins(hf.AutoModelForCausalLM, DECODERS["gemma2"])
    inputs = padded_tokens("left")
    assert_same_outputs(
        [torch.compile(ours, fullgraph=True, backend="aot_eager"), eager], inputs, 2, inputs["attention_mask"]
    )


def test_a_users_dense_mask_is_honoured():
    mask = torch.zeros(3, 1, 20, 20).masked_fill(torch.rand(3, 1, 20, 20) < 0.3, torch.finfo().min)
    assert_same_outputs(
        random_twins(hf.AutoModelForCausalLM, DECODERS["llama"]), padded_tokens("left") | {"attention_mask": mask}, 2
    )


@pytest.mark.parametrize(
    "pattern",
    [
        masking_utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.long)),
        masking_utils.or_masks(masking_utils.causal_mask_function, lambda batch, head, query, key: key < 3),
        masking_utils.and_masks(masking_utils.causal_mask_function, lambda batch, head, query, key: key % 2 == 0),
        masking_utils.sliding_window_causal_mask_function(3),
    ],
)
def test_any_pattern_is_kept_and_looks_like_eagers_mask(pattern):
    arguments = {"batch_size": 1, "q_length": 9, "kv_length": 9, "mask_function": pattern}
    mask, dense = hf.AttentionMaskInterface()["headwise"](**arguments), masking_utils.eager_mask(**arguments)
    inputs = qkv(1, 2, 9, 8)
    output = hf.AttentionInterface()["headwise"](torch.nn.Module(), *inputs, mask)[0]
    torch.testing.assert_close(output, headwise.attention(*inputs, bias=dense).transpose(1, 2))
    assert torch.equal(mask + 0, dense)


@pytest.mark.parametrize(
    ("queries", "causal", "expected"),
    [
        (4, True, {"causal": True, "window": (2, 0), "offset": 0}),
        (1, True, {"window": (2, 0), "offset": 8}),
        (9, False, {"window": (2, 2)}),
    ],
)
def test_without_a_mask_or_a_model_the_flags_decide(queries, causal, expected):
    inputs = qkv(1, 2, queries, 8, keys=9)
    output = hf.AttentionInterface()["headwise"](torch.nn.Module(), *inputs, None, is_causal=causal, sliding_window=3)[
        0
    ]
    assert torch.equal(output, headwise.attention(*inputs, **expected).transpose(1, 2))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_long_padded_and_packed_batches_build_no_dense_mask():
    printed = run_script("""
        import torch, transformers as hf, headwise.transformers
        torch.set_grad_enabled(False)
        sizes = dict(vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=2)
        sizes |= dict(num_attention_heads=1, max_position_embeddings=16384)
        tokens, index = torch.ones(1, 16384, dtype=torch.long), torch.arange(16384)[None]
        for config in (hf.Gemma2Config(**sizes, num_key_value_heads=1, head_dim=16), hf.BertConfig(**sizes)):
            model = hf.AutoModel.from_config(config, attn_implementation="headwise").eval()
            model(tokens[:, :8])
            print(peak_mb(lambda: model(tokens, attention_mask=index > 99)))
            print(peak_mb(lambda: model(tokens, position_ids=index % 5000, use_cache=False)))
    """)
    assert len(printed.split()) == 4
    assert max(map(float, printed.split())) < 64  # A boolean mask alone is 256.


@torch.no_grad()
def test_repeated_calls_without_a_mask_follow_the_layer():
    models, inputs = random_twins(hf.AutoModel, ENCODERS["bert"]), {"input_ids": torch.randint(5, 90, (1, 12))}
    for scaling in (0.3, 0.3, 40.0, 40.0):
        for model in models:
            model.encoder.layer[0].attention.self.scaling = scaling
        assert_same_outputs(models, inputs, 2)
    assert_close(*(model(**inputs, output_attentions=True).attentions[1] for model in models))


@torch.no_grad()
@pytest.mark.parametrize("name", DECODERS)
def test_repeated_calls_with_a_mask_follow_the_layer_and_the_mask(name):
    models = random_twins(hf.AutoModel, DECODERS[name])
    for scaling, side, length in ((0.3, "left", 20), (0.3, "right", 20), (0.3, "left", 9), (4.0, "left", 9)):
        for model in models:
            next(x for x in model.modules() if hasattr(x, "scaling")).scaling = scaling
        inputs = padded_tokens(side, length)
        assert_same_outputs(models, inputs, 2, inputs["attention_mask"])
        assert_same_outputs(models, {"input_ids": inputs["input_ids"]}, 2)
