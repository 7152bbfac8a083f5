"""`unpad` by packing, and which models and calls get that."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from model_checks import assert_close
from test_unpad import (
    CONFIGS,
    DECODERS,
    MASKS,
    UNSERVED,
    assert_same_gradients,
    assert_same_loss_and_gradients,
    batch,
    twins,
)

import headwise
import headwise.torch
from headwise.torch import _dispatch
from headwise.transformers import unpad

pytestmark = pytest.mark.usefixtures("free_calls")


def tokens_seen(model):
    """Fills, as the model runs, with the tokens that each projection inside a layer is given."""
    seen = set()
    for stack in (x for x in model.modules() if isinstance(x, torch.nn.ModuleList)):
        for part in stack.modules():
            if isinstance(part, (torch.nn.Linear, hf.Conv1D)):
                part.register_forward_pre_hook(lambda _, given: seen.add(given[0].shape[:-1].numel()))
    return seen


@pytest.mark.parametrize("name", [x for x in CONFIGS if x not in (*UNSERVED, "t5")])
@torch.no_grad()
def test_layers_see_only_real_tokens_and_give_the_padded_outputs(name, calls):
    ours, stock = twins(name=name)
    seen = tokens_seen(ours)
    for padding in MASKS:
        inputs = batch(padding)
        real = inputs["attention_mask"].bool()
        seen.clear(), calls()
        actual, expected = (model(**inputs, output_hidden_states=True) for model in (ours, stock))
        pooled = int((~real[:, 0]).sum()) if "pooler_output" in actual else 0
        assert seen == {int(real.sum()) + pooled}
        assert calls() == (2, 0, 0)
        for x, y in zip(*([z.last_hidden_state, *z.hidden_states] for z in (actual, expected)), strict=True):
            assert_close(x[real], y[real])
            assert not x[~real].any()


@pytest.mark.parametrize(
    ("auto_class", "name"),
    [
        (hf.AutoModelForSequenceClassification, "bert"),
        (hf.AutoModelForSequenceClassification, "llama"),
        (hf.AutoModelForTokenClassification, "distilbert"),
        (hf.AutoModelForMaskedLM, "modernbert"),
        (hf.AutoModelForCausalLM, "gemma2"),
    ],
)
def test_tasks_have_the_same_loss_and_gradients(auto_class, name):
    models, inputs = twins(auto_class, name), batch()
    assert_same_loss_and_gradients(auto_class, models, inputs)


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama"])
@torch.no_grad()
def test_a_head_that_pools_a_padding_token_gets_its_state(name):
    ours, stock = twins(hf.AutoModelForSequenceClassification, name)
    stock.set_attn_implementation("sdpa")  # Under eager, a token that sees no key reads them all.
    inputs = batch("right" if name in DECODERS else "left")
    actual = ours(**inputs, output_hidden_states=True)
    assert_close(actual.logits, stock(**inputs).logits)
    assert not actual.hidden_states[-1][inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_checkpointing_repeats_the_packed_run_and_its_dropout(name, is_reentrant):
    plain = twins(name=name, attention_dropout=0.2)[0].train()
    saving = copy.deepcopy(plain)
    saving.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    inputs, seen = batch("scattered"), tokens_seen(saving)
    for model in (saving, plain):
        torch.manual_seed(1)
        model(**inputs).last_hidden_state.sin().sum().backward()
    assert seen == {int(inputs["attention_mask"].sum())}
    assert_same_gradients(saving, plain)


@torch.no_grad()
def test_other_forms_of_a_call():
    (ours, stock), inputs = twins(), batch("left")
    mask, real = inputs["attention_mask"], inputs["attention_mask"].bool()
    given = {"token_type_ids": inputs["input_ids"] % 2, "position_ids": torch.randint(40, mask.shape)}
    embedded = torch.randn(3, 16, 32)
    for call in (
        lambda model: model(inputs["input_ids"], mask, return_dict=False)[0],
        lambda model: model(inputs["input_ids"], mask.float(), **given)[0],
        lambda model: model(inputs_embeds=embedded, attention_mask=real)[0],
    ):
        assert_close(call(ours)[real], call(stock)[real])
        assert not call(ours)[~real].any()
    assert_close(ours(inputs["input_ids"])[0], stock(inputs["input_ids"])[0])


@torch.no_grad()
def test_maps_keep_the_tokens_places():
    (ours, stock), inputs = twins(), batch("scattered")
    real = inputs["attention_mask"].bool()[:, None, :, None]
    expected = stock(**inputs, output_attentions=True).attentions
    for x, y in zip(ours(**inputs, output_attentions=True).attentions, expected, strict=True):
        assert_close(x, y * real)
    with headwise.capture(ours) as captured:
        ours(**inputs)
    assert_close(torch.tensor(captured.weights(1)) * real[0], expected[1][0] * real[0])


def test_saving_copying_and_hooks_are_unaffected(tmp_path):
    stock = hf.AutoModelForMaskedLM.from_config(copy.deepcopy(CONFIGS["bert"])).eval()
    model, shapes = copy.deepcopy(stock), []
    hook = model.bert.encoder.layer[0].register_forward_hook(lambda _, x, y: shapes.append((x[0].shape, y.shape)))
    generator = torch.get_rng_state()
    assert unpad(unpad(model)) is model
    assert torch.equal(generator, torch.get_rng_state())
    inputs = batch()
    logits = model(**inputs).logits
    assert shapes == [((3, 16, 32), (3, 16, 32))]
    hook.remove()

    assert type(model) is type(stock)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    model.save_pretrained(tmp_path)
    assert torch.equal(hf.AutoModelForMaskedLM.from_pretrained(tmp_path)(**inputs).logits, stock(**inputs).logits)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.bert.encoder.layer[0].output.dense.weight)
    for other in copies:
        assert torch.equal(other(**inputs).logits, logits)


@pytest.mark.parametrize(
    "change",
    [lambda x: x + torch.arange(3.0)[:, None, None] * x.sin(), lambda x: torch.stack([x[0], -x[1], x[2]])],
    ids=["by broadcasting", "by index"],
)
@torch.no_grad()
def test_a_hook_that_needs_the_rows_gets_them(change):
    models, inputs = twins(), batch()
    for model in models:
        model.encoder.layer[1].output.dense.register_forward_hook(lambda _, given, x: change(x))
    with pytest.warns(UserWarning, match="needs the batch's rows"):
        actual = models[0](**inputs, output_hidden_states=True)
    assert len(actual.hidden_states) == 3
    assert_close(actual[0], models[1](**inputs)[0])


@torch.no_grad()
def test_a_capture_of_another_model_leaves_attention_on_the_real_tokens(monkeypatch):
    model, shapes, attend = twins()[0], set(), _dispatch.attend
    monkeypatch.setattr(_dispatch, "attend", lambda q, *rest: shapes.add(q.shape) or attend(q, *rest))
    with headwise.capture(copy.deepcopy(model)):
        model(batch()["input_ids"], torch.arange(16) < torch.tensor([[16], [5], [2]]))
    assert shapes == {(23, 4, 8)}


@pytest.mark.parametrize("name", ["bert", "mpnet"])
def test_the_status_says_what_is_served_and_unpadded(name):
    ours, stock = map(headwise.status, twins(name=name))
    assert (stock.served, stock.unpadded, set(stock.with_host)) == (False, False, {"attention", "padding"})
    assert (ours.served, ours.unpadded) == (name == "bert", True)
    assert ours.unpadded_by == ("packing" if name == "bert" else "groups") and f"by {ours.unpadded_by}." in str(ours)
    assert ours.with_host == ({} if name == "bert" else {"attention": stock.with_host["attention"]})
    assert ("does not call registered attention" in str(stock)) == (name == "mpnet")


def test_the_trial_is_not_counted_even_under_the_switch(calls):
    with headwise.torch.enabled():
        for name in ("bert", "mpnet"):
            twins(name=name)
    assert calls() == (0, 0, 0)


def test_hidden_states_lie_on_the_path_to_the_loss_in_training():
    models, inputs = twins(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0), batch()
    outputs = [model.train()(**inputs, output_hidden_states=True) for model in models]
    assert_close(*(torch.autograd.grad(x.pooler_output.sum(), x.hidden_states[1])[0] for x in outputs))


def test_a_decoder_is_packed_unless_it_fills_a_cache():
    ours, inputs = twins(name="llama", use_cache=True)[0], batch()
    seen = tokens_seen(ours)

    def rows(**extra):
        seen.clear()
        ours(**inputs, **extra)
        return seen

    assert rows() == {16, 5, 2}
    assert rows(use_cache=False) == {22}
    ours.train().gradient_checkpointing_enable()
    assert rows() == {22}
    ours.eval().set_attn_implementation("sdpa")
    assert rows(use_cache=False) == {16, 5, 2} and headwise.status(ours).unpadded_by == "groups"


@torch.no_grad()
def test_an_encoder_is_packed_whatever_use_cache_says():
    ours = twins(use_cache=True)[0]
    seen = tokens_seen(ours)
    ours(**batch())
    assert seen == {22}


@torch.no_grad()
def test_rotary_frequencies_may_follow_the_padded_length():
    rope, inputs = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}, batch()
    ours, stock = twins(name="llama", rope_parameters=rope, max_position_embeddings=12)
    assert_close(ours(**inputs)[0], stock(**inputs)[0] * inputs["attention_mask"][..., None])


class CountsItsColumns(torch.nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[1])[:, None]


@torch.no_grad()
def test_a_model_that_packing_would_change_runs_in_groups():
    stock, inputs = twins()[1], batch()
    stock.encoder.layer[0].intermediate.intermediate_act_fn = CountsItsColumns()
    ours = unpad(copy.deepcopy(stock))
    assert headwise.status(ours).unpadded_by == "groups"
    assert_close(ours(**inputs)[0], stock(**inputs)[0] * inputs["attention_mask"][..., None])
