"""A later transformers may add an argument, change a mask or rename a method. The result is then still eager's."""

import copy
import functools

import pytest
import torch
import transformers as hf
from model_checks import assert_close, assert_same_outputs, padded_tokens, random_twins
from support import qkv, run_script
from test_transformers import DECODERS
from transformers import masking_utils
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama

import headwise
from headwise._engine import hosts
from headwise.transformers import Cache, _attention, _compat, _eager_trial, _model_code

pytestmark = pytest.mark.usefixtures("fresh_warnings")
stock_attention, stock_mask = modeling_llama.eager_attention_forward, masking_utils.sdpa_mask


@pytest.fixture(autouse=True)
def _nothing_is_known_yet(monkeypatch):
    for assumption in hosts.ASSUMPTIONS:
        if assumption.host == "transformers":
            monkeypatch.setattr(assumption, "mismatch", None)
    monkeypatch.setattr(_compat, "_mask_kinds", {})
    monkeypatch.setattr(_eager_trial, "verdicts", {})
    monkeypatch.setattr(_attention, "left_to_eager", {})
    caches = (
        _model_code._named_functions,
        _model_code.vocabulary,
        _model_code.place_of_eager,
        _model_code.eager_attention,
    )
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
    assert calls()[0] == 0 and "takes heat" in headwise.status(ours).with_host["LlamaAttention"]
    ours(**padded_tokens("left"), unread=3.0)
    assert calls()[0] == 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nor_is_its_default(is_compiled, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_with_a_default)
    wrap = torch.compile(backend="eager", fullgraph=True) if is_compiled else lambda model: model
    found = headwise.status(assert_as_eager("llama", "takes heat", wrap))
    assert not found.served and "takes heat" in found.with_host["LlamaAttention"]


def nested():
    def attend(module, query, *args, heat=3, **kwargs):
        return stock_attention(module, query * heat, *args, **kwargs)

    return attend


@pytest.mark.parametrize(
    "function",
    [nested(), functools.wraps(stock_attention)(nested()), functools.partial(eager_attention_with_a_parameter, heat=3)],
)
def test_however_the_function_was_made(function, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    assert_as_eager("llama", "takes heat")


def capped(module, query, key, value, mask, **kwargs):
    return modeling_gemma2.eager_attention_forward(module, query, key, value, mask, softcap=50.0, **kwargs)


def with_clamped_scores(module, query, key, value, mask, scaling, **_):
    key, value = (modeling_llama.repeat_kv(x, module.num_key_value_groups) for x in (key, value))
    weights = ((query @ key.mT * scaling).clamp(-100, 100) + mask).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


def with_a_gate(module, query, *args, **kwargs):
    """The gate is 1 until it is trained."""
    gate = module.o_proj.weight.sum() * 0 + 1
    return stock_attention(module, query * gate, *args, **kwargs)


BODIES = {
    "scaled": lambda module, q, *args, **kwargs: stock_attention(module, q * 1.1, *args, **kwargs),
    "clamped": lambda module, q, k, v, *args, **kwargs: stock_attention(module, q, k, v.clamp(-8, 8), *args, **kwargs),
    "regrouped": lambda module, q, k, *args, **kwargs: stock_attention(module, q, k.flip(1), *args, **kwargs),
    "capped": capped,
    "clamped scores": with_clamped_scores,
    "gated": with_a_gate,
    "by layer": lambda module, q, *args, **kwargs: stock_attention(module, q / (module.layer_idx + 1), *args, **kwargs),
}


@pytest.mark.parametrize("body", BODIES)
def test_a_changed_body_of_attention(body, monkeypatch, calls):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", BODIES[body])
    found = headwise.status(assert_as_eager("llama", "LlamaAttention is not the formula"))
    assert calls()[0] == 0 and not found.served and "not the formula" in found.with_host["LlamaAttention"]


@pytest.mark.parametrize("narrower", [0, 1])
def test_an_attention_that_begins_to_apply_its_window(narrower, monkeypatch):
    def attend(module, query, key, value, mask, sliding_window=None, **kwargs):
        too_far = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(narrower - sliding_window)
        return stock_attention(module, query, key, value, mask.masked_fill(too_far, torch.finfo().min), **kwargs)

    monkeypatch.setattr("transformers.models.mistral.modeling_mistral.eager_attention_forward", attend)
    if narrower:
        assert_as_eager("mistral", "MistralAttention is not the formula")
    else:
        inputs = padded_tokens("left")
        assert_same_outputs(random_twins(hf.AutoModel, DECODERS["mistral"]), inputs, 2, inputs["attention_mask"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_also_if_the_first_call_is_compiled(dynamic, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", BODIES["scaled"])
    assert_as_eager("llama", "not the formula", torch.compile(backend="eager", fullgraph=True, dynamic=dynamic))


@pytest.mark.parametrize("name", DECODERS)
def test_a_stock_attention_passes_one_trial_that_leaves_no_trace(name, monkeypatch, calls):
    results, differs = [], _eager_trial._differs
    monkeypatch.setattr(_eager_trial, "_differs", lambda *args: results.append(differs(*args)))
    model, inputs = random_twins(hf.AutoModel, DECODERS[name])[0], padded_tokens("left")
    state = torch.get_rng_state()
    model(**inputs)
    tried = len(results)
    model(**inputs)
    assert results == [False] * tried and 0 < tried <= 2 and calls()[0] == 4
    assert torch.equal(state, torch.get_rng_state())


def test_an_attention_that_cannot_be_tried_is_served(monkeypatch, calls):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *args, **kwargs: 1 / 0)
    random_twins(hf.AutoModel, DECODERS["llama"])[0](**padded_tokens("left"))
    assert calls()[0] == 2


stock_forward = modeling_llama.LlamaAttention.forward


def wrapped(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs)


@pytest.mark.parametrize(
    "forward",
    [
        wrapped(wrapped(stock_forward)),
        lambda *args, **kwargs: stock_forward(*args, **kwargs),
        functools.partialmethod(stock_forward),
    ],
)
def test_a_wrapped_layer_is_served_and_checked(forward, monkeypatch, calls):
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_with_a_parameter)
    ours = assert_as_eager("llama", "takes heat", heat=3.0)
    ours(**padded_tokens("left"))
    assert calls()[0] == 2


def test_a_replaced_layer_is_named(monkeypatch):
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda self, hidden_states, **_: (hidden_states, None)
    )
    with pytest.warns(headwise.FallbackWarning, match="LlamaAttention.forward replaced"):
        hf.AutoModel.from_config(copy.deepcopy(DECODERS["llama"]), attn_implementation="headwise")


@pytest.mark.parametrize(
    ("name", "function", "queries", "keys"),
    [
        ("causal_mask_function", lambda b, h, q, k: (k <= q) & (q - k < 64), 100, 100),
        ("causal_mask_function", lambda b, h, q, k: (k <= q) & (q - k < 70000), 1, 70100),
        ("causal_mask_function", lambda b, h, q, k: (k <= q) & (q // 32768 == k // 32768), 1, 32800),
        ("bidirectional_mask_function", lambda b, h, q, k: k - q < 64, 100, 100),
    ],
)
def test_a_mask_function_that_has_changed_only_far_away(name, function, queries, keys, monkeypatch):
    monkeypatch.setattr(masking_utils, name, function)
    sizes = {"batch_size": 1, "q_length": queries, "kv_length": keys, "q_offset": keys - queries}
    with pytest.warns(headwise.FallbackWarning, match="changed its mask functions"):
        mask = hf.AttentionMaskInterface()["headwise"](**sizes, mask_function=function)
    inputs, dense = qkv(1, 1, queries, 8, keys=keys), masking_utils.eager_mask(**sizes, mask_function=function)
    output = hf.AttentionInterface()["headwise"](torch.nn.Module(), *inputs, mask)[0]
    assert_close(output, torch.nn.functional.scaled_dot_product_attention(*inputs, dense).transpose(1, 2))


def test_a_mask_function_whose_meaning_has_changed(monkeypatch, calls):
    def sliding_window_overlay(sliding_window):
        return lambda batch, head, query, key: key >= query - sliding_window

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", sliding_window_overlay)
    assert_as_eager("mistral", "changed its mask functions")
    assert calls()[0] == 2


def test_padding_that_no_longer_hides_the_first_key(monkeypatch):
    def padding_mask_function(real):
        return lambda batch, head, query, key: real[batch, key] | (key == 0)

    monkeypatch.setattr(masking_utils, "padding_mask_function", padding_mask_function)
    assert_as_eager("llama", "changed its mask functions")


def test_a_dense_mask_whose_true_hides(monkeypatch, calls):
    def eager_mask(*args, stock=masking_utils.eager_mask, **kwargs):
        return stock(*args, **kwargs) < 0

    def attend(module, query, key, value, mask, **kwargs):
        return stock_attention(module, query, key, value, torch.where(mask, -1e30, 0), **kwargs)

    monkeypatch.setattr(masking_utils, "eager_mask", eager_mask)
    monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "eager", eager_mask)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    assert_as_eager("llama", "changed (its mask functions|the form of eager's mask)")
    assert calls()[0] == 0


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


def appending(change):
    """As the stock `update`, with `change` applied to all the keys."""

    def update(self, key_states, value_states, *args, **kwargs):
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = change(torch.cat([self.keys, key_states], -2))
        self.values = torch.cat([self.values, value_states], -2)
        return self.keys, self.values

    return update


def update_with_a_keyword(self, key_states, value_states, *args, **kwargs):
    return appending(lambda keys: keys)(self, key_states * kwargs.get("gain", 1), value_states)


UPDATES = {
    "the same": appending(lambda keys: keys),
    "rounds": appending(lambda keys: keys.half().float()),
    "clamps": appending(lambda keys: keys.clamp(-1000, 1000)),
    "evicts": appending(lambda keys: keys * (torch.arange(keys.shape[-2]).flip(0) < 32768)[:, None]),
    "reads a keyword": update_with_a_keyword,
}


@pytest.mark.parametrize("change", UPDATES)
def test_a_cache_layer_whose_change_shows_only_on_some_inputs(change, monkeypatch):
    monkeypatch.setattr(hf.DynamicLayer, "update", UPDATES[change])
    monkeypatch.setattr(_compat, "_were_called", lambda *_: True)
    assert (_compat.CACHE_LAYERS.unsupported_reason() is None) == (change == "the same")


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
