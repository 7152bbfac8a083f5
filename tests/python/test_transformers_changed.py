"""A later transformers may add an argument, change a mask or rename a method. The result is then still eager's."""

import pytest
import torch
import transformers as hf
from model_checks import assert_close, padded_tokens, random_twins
from support import run_script
from test_transformers import DECODERS
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import headwise
from headwise._engine import hosts
from headwise.transformers import Cache, _compat, _model_code

pytestmark = pytest.mark.usefixtures("fresh_warnings")
stock_attention, stock_mask = modeling_llama.eager_attention_forward, masking_utils.sdpa_mask


@pytest.fixture(autouse=True)
def _nothing_is_known_yet(monkeypatch):
    for assumption in hosts.ASSUMPTIONS:
        if assumption.host == "transformers":
            monkeypatch.setattr(assumption, "mismatch", None)
    monkeypatch.setattr(_compat, "_mask_kinds", {})
    caches = _model_code._named_functions, _model_code.eager_attention
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def assert_as_eager(name, reason, wrap=lambda model: model, **arguments):
    (ours, eager), inputs = random_twins(hf.AutoModel, DECODERS[name]), padded_tokens("left") | arguments
    with pytest.warns(headwise.FallbackWarning, match=reason):
        actual = wrap(ours)(**inputs)[0]
    real = inputs["attention_mask"].bool()
    assert_close(actual[real], eager(**inputs)[0][real])
    return ours


def eager_attention_with_a_parameter(module, query, key, value, attention_mask, heat=None, **kwargs):
    return stock_attention(module, query * (heat or 1), key, value, attention_mask, **kwargs)


def eager_attention_with_a_lookup(module, query, key, value, attention_mask, **kwargs):
    return stock_attention(module, query * kwargs.get("heat", 1), key, value, attention_mask, **kwargs)


def eager_attention_with_a_default(module, query, key, value, attention_mask, heat=3, **kwargs):
    return stock_attention(module, query * heat, key, value, attention_mask, **kwargs)


@pytest.mark.parametrize("function", [eager_attention_with_a_parameter, eager_attention_with_a_lookup])
def test_a_new_argument_of_attention_is_not_dropped(function, monkeypatch, calls):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    ours = assert_as_eager("llama", "LlamaAttention takes heat", heat=3.0)
    assert calls()[0] == 0
    ours(**padded_tokens("left"), unread=3.0)
    assert calls()[0] == 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nor_is_its_default(is_compiled, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_with_a_default)
    wrap = torch.compile(backend="eager", fullgraph=True) if is_compiled else lambda model: model
    found = headwise.status(assert_as_eager("llama", "takes heat", wrap))
    assert not found.served and "takes heat" in found.with_host["LlamaAttention"]


def test_a_mask_function_whose_meaning_has_changed(monkeypatch, calls):
    def sliding_window_overlay(sliding_window):
        return lambda batch, head, query, key: key >= query - sliding_window

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", sliding_window_overlay)
    assert_as_eager("mistral", "changed its mask functions")
    assert calls()[0] == 2


def test_a_new_argument_of_the_mask(monkeypatch):
    def sdpa_mask(*args, config=None, **kwargs):
        mask = stock_mask(*args, **kwargs)
        return mask if config is None else mask & (torch.arange(mask.shape[-1]) != 17)

    monkeypatch.setattr(masking_utils, "sdpa_mask", sdpa_mask)
    assert_as_eager("llama", "mask takes config")


@torch.no_grad()
def test_cache_layers_that_keep_something_new_stay_the_hosts(monkeypatch):
    update = hf.DynamicLayer.update

    def update_halved(self, key_states, value_states, *args, **kwargs):
        return update(self, key_states / 2, value_states, *args, **kwargs)

    monkeypatch.setattr(hf.DynamicLayer, "update", update_halved)
    (ours, eager), tokens = random_twins(hf.AutoModel, DECODERS["llama"]), torch.randint(5, 90, (1, 9))
    with pytest.warns(headwise.FallbackWarning, match="caches stay transformers' own"):
        cache = Cache(ours.config)
    assert_close(ours(tokens, past_key_values=cache)[0], eager(tokens)[0])


@pytest.mark.parametrize("change", ["renamed methods", "too old"])
def test_a_host_that_is_otherwise_when_headwise_is_imported(change):
    printed = run_script(f"""
        import inspect, sys, textwrap, warnings, torch, transformers as hf
        from transformers.models.llama import modeling_llama

        def rename(owner, name, *callers):
            setattr(owner, name + "_2", vars(owner)[name])
            delattr(owner, name)
            for caller, method in callers:
                function = inspect.unwrap(vars(caller)[method])
                names = [x + "_2" if x == name else x for x in function.__code__.co_names]
                function.__code__ = function.__code__.replace(co_names=tuple(names))

        if {change!r} == "too old":
            sys.modules["transformers"].__version__ = "5.18.2"
        else:
            rename(hf.GenerationMixin, "_prepare_cache_for_generation", (hf.GenerationMixin, "generate"))
            rename(hf.PreTrainedModel, "post_init", (hf.LlamaModel, "__init__"), (hf.LlamaForCausalLM, "__init__"))
        import headwise.transformers

        sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        tokens, results = torch.randint(5, 40, (1, 6)), []
        with warnings.catch_warnings(record=True) as caught:
            for name in ("headwise", "eager"):
                torch.manual_seed(0)
                model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**sizes), attn_implementation=name)
                result = model.generate(tokens, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
                results.append(torch.stack(result.logits))
        print(torch.equal(*results), headwise.call_counts()["forward"], [str(x.message) for x in caught])
    """)
    assert printed.startswith("True 0")
    reasons = ["needs transformers 5.19 or later"] if change == "too old" else ["how it builds", "how generate makes"]
    assert all(reason in printed for reason in reasons)
