"""`unpad` by packing, and which models and calls get that."""

import copy

import pytest
import torch
import transformers as hf
from model_checks import assert_close
from test_unpad import CONFIGS, MASKS, UNSERVED, batch, twins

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
    assert ("lets Headwise replace" in str(stock)) == (name == "mpnet")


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
