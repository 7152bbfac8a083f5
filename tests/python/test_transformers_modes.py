"""transformers under compilers and transforms, with packed texts, and with models that Headwise cannot serve."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from model_checks import assert_close, assert_same_generation, assert_same_outputs, padded_tokens, random_twins
from support import run_script
from sweep import unpadding
from sweep.compare import build, compare
from sweep.configs import small_settings
from torch.utils.flop_counter import FlopCounterMode

import headwise

pytestmark = pytest.mark.usefixtures("fresh_warnings")
TWO_LAYERS = hf.BertConfig(num_hidden_layers=2)
may_fall_back = pytest.mark.filterwarnings("ignore::headwise.FallbackWarning")
needs_inkling = pytest.mark.skipif(not hasattr(hf, "Inkling2TextModel"), reason="this transformers has no Inkling 2")


def small(name, implementations=("headwise", "eager"), **settings):
    model_class = getattr(hf, name)
    config = model_class.config_class.from_dict(next(small_settings(model_class.config_class)) | settings)
    return [build(model_class, config, implementation) for implementation in implementations]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("Qwen3ForCausalLM", "served"),
        ("RobertaModel", "served"),
        ("BartForConditionalGeneration", "served"),
        ("CLIPModel", "served"),
        ("DeepseekV32ForCausalLM", "served"),
        ("GlmMoeDsaForCausalLM", "served"),
        pytest.param("Inkling2ForCausalLM", "served", marks=needs_inkling),
        ("BigBirdPegasusModel", "served in part"),
        ("GitForCausalLM", "left to eager"),
        ("BloomForCausalLM", "left to eager"),
        ("MptForCausalLM", "left to eager"),
        ("MambaModel", "left to eager"),
    ],
)
def test_a_sample_of_the_sweep(name, verdict):
    outcome = compare(getattr(hf, name), compiles=name in ("Qwen3ForCausalLM", "BigBirdPegasusModel"))
    assert outcome.verdict == verdict, outcome.detail


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("RobertaForTokenClassification", "unpadded"),
        ("Gemma3ForCausalLM", "unpadded"),
        ("BartForSequenceClassification", "unpadded"),
        ("Lfm2ForCausalLM", "unpadded"),
        ("MobileBertForMaskedLM", "unpadded"),
        ("FlavaForPreTraining", "unpadded"),
        ("FlavaModel", "padded"),
        ("GitForCausalLM", "padded"),
        ("ConvBertModel", "refused"),
        ("FNetModel", "refused"),
    ],
)
def test_a_sample_of_the_sweep_of_unpad(name, verdict):
    outcome = unpadding.compare(getattr(hf, name))
    assert outcome.verdict == verdict, outcome.detail


def counted(function):
    with FlopCounterMode(display=False):
        return function()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")()


def transformed(function):
    return torch.func.grad(lambda x: (x * (y := function()).sum(), y), has_aux=True)(torch.ones(()))[1]


@may_fall_back
@pytest.mark.parametrize("mode", [counted, compiled, transformed])
@pytest.mark.parametrize(
    ("name", "settings", "arguments"),
    [
        ("BigBirdPegasusModel", {}, dict),
        ("SplinterModel", {}, dict),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 1}, lambda: {"logits_to_keep": 3}),
        (
            "BertModel",
            {"is_decoder": True},
            lambda: {"past_key_values": hf.StaticCache(TWO_LAYERS, 30)},
        ),
        ("PaliGemmaModel", {}, lambda: {"token_type_ids": (torch.arange(20) >= 9).long().expand(3, 20)}),
        ("DeepseekV4Model", {}, dict),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_traced_model_gets_eagers_mask(name, settings, arguments, mode):
    ours, eager = small(name, **settings)
    padded = padded_tokens("right")
    for inputs in [padded] if mode is compiled else [padded, {"input_ids": padded["input_ids"]}]:
        assert_close(
            mode(lambda inputs=inputs: ours(**inputs, **arguments())[0])[0], eager(**inputs, **arguments())[0][0], 1e-4
        )


@pytest.mark.parametrize("mode", [lambda function: function(), counted, compiled])
@pytest.mark.parametrize("edits", [False, True])
def test_a_mask_that_the_model_changes_in_place_is_the_one_that_counts(mode, edits):
    q = torch.randn(1, 2, 6, 4)
    make_mask, attend = hf.AttentionMaskInterface()["headwise"], hf.AttentionInterface()["headwise"]
    layer = torch.nn.Module()

    def model():
        mask = make_mask(batch_size=1, q_length=6, kv_length=6)
        if edits:
            mask[..., :3] = 0
        return attend(layer, q, q, q, mask)[0]

    visible = torch.ones(6, 6).tril().bool() | (torch.arange(6) < (3 if edits else 0))
    torch.testing.assert_close(mode(model), headwise.attention(q, q, q, mask=visible).transpose(1, 2))


def test_padding_that_a_convolution_carries_on_is_eagers():
    config = hf.RecurrentGemmaConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        block_types=["attention", "recurrent"],
    )
    models = [build(hf.RecurrentGemmaForCausalLM, config, name) for name in ("headwise", "eager")]
    inputs = padded_tokens("left")
    assert_same_outputs(models, inputs, 1, inputs["attention_mask"])
    assert_same_generation(models, inputs)


def test_cross_attention_without_a_mask_sees_every_key():
    models = small("MllamaTextModel", cross_attention_layers=[1])
    assert_same_outputs(
        models, {"input_ids": torch.randint(5, 90, (2, 7)), "cross_attention_states": torch.randn(2, 9, 64)}, 2
    )


@needs_inkling
def test_sinks_for_each_token_have_eagers_gradients():
    tokens, models = torch.randint(5, 90, (2, 9)), small("Inkling2TextModel")
    for model in models:
        model(tokens)[0][..., 0].sum().backward()
    assert any("sink" in name and x.grad is not None for name, x in models[1].named_parameters())
    for ours, eager in zip(*(model.parameters() for model in models), strict=True):
        if eager.grad is not None:
            torch.testing.assert_close(ours.grad, eager.grad, atol=1e-4, rtol=1e-3)


def packed_texts():
    bounds = torch.tensor([0, 11, 31], dtype=torch.int32)
    positions = torch.cat([torch.arange(11), torch.arange(20)])[None]
    return {
        "input_ids": torch.randint(5, 90, (1, 31)),
        "position_ids": positions,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
    }


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("mode", [lambda function: function(), compiled])
@pytest.mark.parametrize("name", ["ModernBertModel", "LlamaModel"])
def test_cu_seq_lens_give_each_text_its_own_output(name, mode):
    (ours, eager), inputs = small(name), packed_texts()
    apart = torch.cat([eager(text)[0] for text in inputs["input_ids"].split([11, 20], 1)], 1)
    assert_close(mode(lambda: ours(**inputs)[0]), apart)


def test_cu_seq_lens_may_differ_for_queries_and_keys_but_must_fit():
    q, k = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 9, 4)
    attend, bounds = hf.AttentionInterface()["headwise"], {"cu_seq_lens_q": torch.tensor([0, 2, 3])}
    output = attend(torch.nn.Module(), q, k, k, None, is_causal=True, cu_seq_lens_k=torch.tensor([0, 5, 9]), **bounds)[
        0
    ]
    texts = zip(q.split([2, 1], 2), k.split([5, 4], 2), strict=True)
    apart = [headwise.attention(x, y, y, causal=True, offset=3) for x, y in texts]
    torch.testing.assert_close(output, torch.cat(apart, 2).transpose(1, 2))
    with pytest.raises(ValueError, match=r"cu_seq_lens_k is \[0, 5, 8\]"):
        attend(torch.nn.Module(), q, k, k, None, cu_seq_lens_k=torch.tensor([0, 5, 8]), **bounds)


@pytest.mark.parametrize("name", ["ModernBertModel", "DistilBertModel"])
def test_position_ids_alone_do_not_pack_an_encoder(name):
    inputs = {key: x for key, x in packed_texts().items() if key in ("input_ids", "position_ids")}
    assert_close(*(model(**inputs)[0] for model in small(name)))


@pytest.mark.parametrize("name", ["SamModel", "BarkModel", "DebertaV2Model", "BloomModel"])
def test_a_model_that_cannot_be_served_is_eager_with_one_warning_or_an_error(name, monkeypatch):
    model_class = getattr(hf, name)

    def load(implementation="headwise"):
        with torch.device("meta"):
            return model_class._from_config(model_class.config_class(), attn_implementation=implementation)

    with pytest.warns(headwise.FallbackWarning, match="runs as eager") as caught:
        model = load()
    assert [x.category for x in caught].count(headwise.FallbackWarning) == 1
    assert {x.config._attn_implementation for x in model.modules() if isinstance(x, hf.PreTrainedModel)} == {"eager"}
    monkeypatch.setenv("HEADWISE_STRICT", "1")
    for switch in (load, lambda: load("eager").set_attn_implementation("headwise")):
        with pytest.raises(RuntimeError, match="HEADWISE_STRICT"):
            switch()


@may_fall_back
def test_a_model_that_is_saved_whole_works_where_headwise_was_not_imported(tmp_path):
    inputs = padded_tokens("right")
    models = [small(name, ["headwise"])[0] for name in ("MPNetModel", "BertModel")]
    assert type(copy.deepcopy(models[1]).config._attn_implementation) is str
    (tmp_path / "models").write_bytes(pickle.dumps([(model, inputs, model(**inputs)[0].detach()) for model in models]))
    printed = run_script(f"""
        import pickle, sys, torch
        for model, inputs, expected in pickle.loads(open({str(tmp_path / "models")!r}, "rb").read()):
            torch.testing.assert_close(model(**inputs)[0], expected)
        print(sys.modules["headwise"].call_counts()["forward"])
    """)
    assert printed == "2"


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_returned_maps_have_eagers_gradient(name):
    tokens = torch.randint(5, 90, (2, 9))
    results = [model(tokens, labels=tokens, output_attentions=True) for model in small(name)]
    assert_close(*(torch.stack(torch.autograd.grad(x.loss, x.attentions)) for x in results))


def test_whisper_is_served_during_token_timestamps_and_after(calls):
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**sizes, **tokens, vocab_size=100, max_source_positions=25, begin_suppress_tokens=None)
    (ours, eager), audio = random_twins(hf.AutoModelForSpeechSeq2Seq, config), torch.randn(1, 80, 50)
    results = []
    for model in (ours, eager):
        model.generation_config.alignment_heads = [[0, 0]]
        results.append(model.generate(audio, max_new_tokens=5, min_new_tokens=5, return_token_timestamps=True))
    assert calls()[0] == 1 + 2 * 5
    assert results[1]["token_timestamps"].any()
    for name in ("sequences", "token_timestamps"):
        assert torch.equal(results[0][name], results[1][name])
    ours.generate(audio, max_new_tokens=1)
    assert calls()[0] == 3
    ours.config._attn_implementation = "eager"
    ours.generate(audio, max_new_tokens=1)
    assert calls()[0] == 0


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("additive", [False, True])
def test_keys_that_are_selected_by_index_are_the_only_ones_seen(heads, additive):
    q, causal = torch.randn(1, 2, 6, 4), torch.ones(1, 1, 6, 6).tril().bool()
    indices = torch.randint(-1, 7, (1, *heads, 6, 3), dtype=torch.int32)
    indices[..., 0] = torch.arange(6)
    mask = torch.where(causal, 0, torch.finfo().min) if additive else causal
    output = hf.AttentionInterface()["headwise"](torch.nn.Module(), q, q, q, mask, indices=indices)[0]
    selected = (indices[..., None] == torch.arange(6)).any(-2)
    torch.testing.assert_close(output, headwise.attention(q, q, q, mask=causal & selected).transpose(1, 2))


def test_a_padding_mask_may_be_refilled_before_the_backward_pass():
    inputs, gradients = padded_tokens("right"), []
    for model in small("LlamaModel"):
        mask = inputs["attention_mask"].bool()
        loss = model(inputs["input_ids"], attention_mask=mask, use_cache=False)[0][..., 0].sum()
        mask.fill_(True)
        gradients.append(torch.autograd.grad(loss, model.embed_tokens.weight)[0])
    assert_close(*gradients)
