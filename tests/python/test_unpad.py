"""`unpad` in groups of like length, what packing shares with that, and what it refuses."""

import copy
import inspect
import itertools
import pickle
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from model_checks import assert_close
from test_transformers import DECODERS, ENCODERS, SMALL, T5, TOKENS

import headwise
from headwise.transformers import unpad
from headwise.transformers._unpad.groups import plan_groups

pytestmark = pytest.mark.usefixtures("free_calls")
in_groups = pytest.mark.usefixtures("in_groups")
NARROW = SMALL | {"intermediate_size": 48}
CONFIGS = ENCODERS | DECODERS
CONFIGS |= {
    "roberta": hf.RobertaConfig(**NARROW),
    "distilbert": hf.DistilBertConfig(vocab_size=100, dim=32, n_layers=2, n_heads=4, hidden_dim=48),
    "albert": hf.AlbertConfig(**NARROW, embedding_size=16),
    "t5": T5,
}
#: Their attention is their own.
UNSERVED = {
    "mpnet": hf.MPNetConfig(**NARROW),
    "deberta": hf.DebertaV2Config(
        **NARROW, relative_attention=True, pos_att_type=["c2p", "p2c"], pooler_hidden_size=32
    ),
    "bloom": hf.BloomConfig(**SMALL, **TOKENS),
}
CONFIGS |= UNSERVED
MASKS = {
    "right": ["1111111111111111", "1111100000000000", "1000000000000000"],
    "left": ["0000111111111111", "0000000000011111", "0111111111111111"],
    "scattered": ["1100111000011110", "1111111111111111", "1000000010000001"],
    "an empty row": ["1111111111100000", "0000000000000000", "1110000000000000"],
}


def batch(padding="right"):
    mask = torch.tensor([[int(x) for x in row] for row in MASKS[padding]])
    return {"input_ids": torch.randint(5, 90, mask.shape), "attention_mask": mask}


def twins(auto_class=hf.AutoModel, name="bert", **settings):
    config = copy.deepcopy(CONFIGS[name])
    config.update({"use_cache": False} | settings)
    if name == "t5" and auto_class is hf.AutoModel:
        auto_class = hf.AutoModelForTextEncoding
    stock = auto_class.from_config(config, attn_implementation="eager").eval()
    return unpad(copy.deepcopy(stock)), stock


def tokens_seen(model):
    """Fills, as the model runs, with the tokens that the first projection inside a layer is given in each call."""
    seen, stack = [], next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    part = next(x for x in stack.modules() if isinstance(x, (torch.nn.Linear, hf.Conv1D)))
    part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel()))
    return seen


def span(mask, from_first=True):
    """The tokens from each row's first real one, or from its start, to its last real one. No row is cut below two."""
    rows = ["".join(map(str, row)).rstrip("0") for row in mask.long().tolist()]
    return sum(max(len(row.lstrip("0") if from_first else row), 2) for row in rows)


def computed(mask, is_packed, from_first=True):
    return int(mask.sum()) if is_packed else span(mask, from_first)


def assert_same_gradients(ours, stock):
    """Each against its own size. The floor is for those, such as a key's bias, that are nothing but rounding."""
    floor = 1e-6 * max(float(x.grad.abs().max()) for x in stock.parameters() if x.grad is not None)
    assert floor > 0
    for (name, x), y in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (x.grad is None) == (y.grad is None), name
        if x.grad is not None:
            assert (x.grad - y.grad).abs().max() <= 1e-4 * y.grad.abs().max() + floor, name


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
@in_groups
def test_layers_see_no_padding_around_a_text_and_give_the_padded_outputs(name, calls):
    ours, stock = twins(name=name)
    assert calls() == (0, 0, 0)
    seen = tokens_seen(ours)
    for padding in MASKS:
        inputs = batch(padding)
        real = inputs["attention_mask"].bool()
        seen.clear()
        actual, expected = (model(**inputs, output_hidden_states=True) for model in (ours, stock))
        # A pooler reads the first position, and the others' attention counts positions.
        cuts_left = "pooler_output" not in actual and name not in ("t5", "deberta")
        assert sum(seen) == span(real, cuts_left) * (2 if name == "albert" else 1)
        assert (calls()[0] > 0) == (name not in UNSERVED)
        if "pooler_output" in actual:
            assert_close(actual.pooler_output[real.any(1)], expected.pooler_output[real.any(1)])
        for x, y in zip(*([z.last_hidden_state, *z.hidden_states] for z in (actual, expected)), strict=True):
            assert_close(x[real], y[real])
            assert not x[~real].any()


@pytest.mark.parametrize(
    ("auto_class", "name"),
    [
        (hf.AutoModelForSequenceClassification, "bert"),
        (hf.AutoModelForSequenceClassification, "modernbert"),
        (hf.AutoModelForSequenceClassification, "llama"),
        (hf.AutoModelForTokenClassification, "distilbert"),
        (hf.AutoModelForMaskedLM, "roberta"),
        (hf.AutoModelForMaskedLM, "modernbert"),
        (hf.AutoModelForSequenceClassification, "deberta"),
        (hf.AutoModelForMaskedLM, "mpnet"),
        (hf.AutoModelForCausalLM, "gpt2"),
        (hf.AutoModelForCausalLM, "gemma2"),
    ],
)
def test_tasks_have_the_same_loss_and_gradients(auto_class, name, is_packed):
    models, inputs = twins(auto_class, name), batch()
    seen, real = tokens_seen(models[0]), inputs["attention_mask"].bool()
    is_pooled = auto_class is hf.AutoModelForSequenceClassification
    inputs["input_ids"] *= real
    labels = torch.tensor([0, 1, 1]) if is_pooled else (inputs["input_ids"] % 2).where(real, -100)
    outputs = [model(**inputs, labels=labels) for model in models]
    assert sum(seen) == computed(real, is_packed and name not in UNSERVED)
    assert_close(outputs[0].loss, outputs[1].loss)
    assert_close(*(x.logits if is_pooled else x.logits[real] for x in outputs))
    assert is_pooled or not outputs[0].logits[~real].any()
    for output in outputs:
        output.loss.backward()
    assert_same_gradients(*models)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "modernbert", "deberta", "llama", "gpt2"])
@torch.no_grad()
def test_a_head_that_pools_a_padding_token_gets_its_state(name, is_packed):
    ours, stock = twins(hf.AutoModelForSequenceClassification, name)
    if name not in UNSERVED:
        stock.set_attn_implementation("sdpa")  # Under eager, a token that sees no key reads them all.
    inputs = batch("right" if name in DECODERS else "left")
    actual = ours(**inputs, output_hidden_states=True)
    assert_close(actual.logits, stock(**inputs).logits)
    assert not actual.hidden_states[-1][inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize("end", [2, 98], ids=["the highest token", "the first end token"])
@torch.no_grad()
@in_groups
def test_clip_pools_its_end_token_even_in_the_padding(end):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    stock = hf.CLIPTextModel(hf.CLIPTextConfig(**sizes, vocab_size=99, bos_token_id=1, eos_token_id=end)).eval()
    ours = unpad(copy.deepcopy(stock))
    tokens = torch.tensor([[5, 6, 7, 98, 98], [5, 6, 98, 98, 98]])
    for real in ([[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]], [[1, 1, 0, 0, 0], [1, 1, 0, 0, 0]]):
        assert_close(*(model(tokens, torch.tensor(real)).pooler_output for model in (ours, stock)))
    seen = tokens_seen(ours)
    ours(tokens, torch.tensor([[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]]))
    assert sum(seen) == 7


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_checkpointing_repeats_the_run_and_its_dropout(name, is_reentrant, is_packed):
    plain = twins(name=name, attention_dropout=0.2)[0].train()
    saving = copy.deepcopy(plain)
    saving.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    inputs, seen = batch("scattered" if is_packed else "right"), tokens_seen(saving)
    for model in (saving, plain):
        torch.manual_seed(1)
        model(**inputs).last_hidden_state.sin().sum().backward()
    assert sum(seen) == 2 * computed(inputs["attention_mask"], is_packed)
    assert_same_gradients(saving, plain)


@torch.no_grad()
def test_other_forms_of_a_call(is_packed):
    (ours, stock), inputs = twins(), batch("left")
    mask, real = inputs["attention_mask"], inputs["attention_mask"].bool()
    extra = {"token_type_ids": inputs["input_ids"] % 2, "position_ids": torch.randint(40, mask.shape)}
    embedded = torch.randn(3, 16, 32)
    for call in (
        lambda model: model(inputs["input_ids"], mask, return_dict=False)[0],
        lambda model: model(inputs["input_ids"], mask.float(), **extra)[0],
        lambda model: model(inputs_embeds=embedded, attention_mask=real)[0],
    ):
        assert_close(call(ours)[real], call(stock)[real])
        assert not call(ours)[~real].any()
    assert_close(ours(inputs["input_ids"])[0], stock(inputs["input_ids"])[0])


@torch.no_grad()
@in_groups
def test_autocast_rounds_no_more_than_in_the_stock_model():
    (ours, stock), inputs = twins(initializer_range=0.2), batch()
    real, seen = inputs["attention_mask"].bool(), tokens_seen(ours)
    exact = stock(**inputs)[0][real]
    with torch.autocast("cpu"):
        errors = [(model(**inputs)[0][real] - exact).norm() / exact.norm() for model in (ours, stock)]
    assert 0 < errors[0] < 1.5 * errors[1] < 0.03
    assert max(seen) < real.numel()


@torch.no_grad()
def test_maps_keep_the_tokens_places(is_packed):
    (ours, stock), inputs = twins(), batch("scattered")
    real = inputs["attention_mask"].bool()[:, None, :, None]
    expected = stock(**inputs, output_attentions=True).attentions
    for x, y in zip(ours(**inputs, output_attentions=True).attentions, expected, strict=True):
        assert_close(x, y * real)
    with headwise.capture(ours) as captured:
        ours(**inputs)
    assert_close(torch.tensor(captured.weights(1)) * real[0], expected[1][0] * real[0])


def test_saving_copying_and_hooks_are_unaffected(tmp_path, is_packed):
    stock = hf.AutoModelForMaskedLM.from_config(copy.deepcopy(CONFIGS["bert"])).eval()
    model, shapes = copy.deepcopy(stock), []
    hook = model.bert.encoder.layer[0].register_forward_hook(lambda _, x, y: shapes.append((x[0].shape, y.shape)))
    generator = torch.get_rng_state()
    assert unpad(unpad(model)) is model
    assert torch.equal(generator, torch.get_rng_state())
    inputs = batch()
    with nullcontext() if is_packed else pytest.warns(UserWarning, match="hook on encoder.layer.0 expects the whole"):
        hooked = model(**inputs).logits
    assert shapes == [((3, 16, 32), (3, 16, 32))]
    hook.remove()
    assert_close(logits := model(**inputs).logits, hooked)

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
    ("auto_class", "name", "extra", "reason"),
    [
        (hf.AutoModel, "bert", {"cu_seq_lens_q": torch.tensor([0, 48])}, "given cu_seq_lens_q"),
        (hf.AutoModelForTokenClassification, "bert", {"labels": torch.ones(3, 16).long()}, "set those labels to -100"),
        (hf.AutoModelForCausalLM, "gpt_oss", {"output_router_logits": True}, "router_logits"),
        (hf.AutoModel, "bert", {"attention_mask": torch.randn(3, 1, 16, 16)}, "not a plain one"),
        (
            hf.AutoModelForQuestionAnswering,
            "bert",
            dict.fromkeys(["start_positions", "end_positions"], torch.zeros(3).long()),
            "span",
        ),
    ],
)
@in_groups
def test_a_call_that_groups_would_change_runs_padded_and_says_so(auto_class, name, extra, reason):
    (ours, stock), inputs = twins(auto_class, name), batch() | extra
    with pytest.warns(UserWarning, match=reason):
        actual = ours(**inputs)
    assert_close(actual[0], stock(**inputs)[0])


@in_groups
def test_hidden_states_of_a_model_in_eval_mode_lie_on_the_path_to_the_loss():
    models, inputs, gradients = twins(), batch(), []
    with pytest.warns(UserWarning, match="hidden states may need gradients"):
        outputs = [model(**inputs, output_hidden_states=True) for model in models]
    for output in outputs:
        gradients += torch.autograd.grad(output.pooler_output.sum(), output.hidden_states[1])
    assert_close(*gradients)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@torch.no_grad()
@in_groups
def test_rotary_frequencies_that_follow_the_padded_length_are_kept(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 12}
    longest = 12 if kind == "dynamic" else 48
    (ours, stock), inputs = twins(name="llama", rope_parameters=rope, max_position_embeddings=longest), batch()
    with pytest.warns(UserWarning, match="past 12 positions"):
        assert_close(ours(**inputs)[0], stock(**inputs)[0])


@pytest.mark.filterwarnings("ignore:Headwise runs this call on its padding")
@torch.no_grad()
@in_groups
def test_generation_and_compiling_give_the_padded_results():
    models, inputs = twins(hf.AutoModelForCausalLM, "llama"), batch("left")
    for use_cache in (True, False):
        ours, stock = (x.generate(**inputs, max_new_tokens=3, do_sample=False, use_cache=use_cache) for x in models)
        assert torch.equal(ours, stock)
    real = inputs["attention_mask"].bool()
    compiled = torch.compile(models[0], backend="eager", fullgraph=True)
    assert_close(compiled(**inputs).logits[real], models[1](**inputs).logits[real])


class MixesInItsLayers(hf.BertModel):
    """Nothing in its names shows it."""

    def __init__(self, config):
        super().__init__(config)
        self.encoder.layer[1].intermediate.intermediate_act_fn = torch.nn.Softmax(1)


class AveragesItsPadding(hf.BertForMaskedLM):
    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask)[0].mean(1)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: hf.ConvBertModel(hf.ConvBertConfig(**NARROW, embedding_size=32)),
            "depend on the padding.*convolution",
        ),
        (lambda: hf.ConvBertModel(hf.ConvBertConfig(**NARROW, embedding_size=32)).bfloat16(), "float32 first"),
        (lambda: hf.XLNetModel(hf.XLNetConfig(vocab_size=100, d_model=16, n_layer=1, n_head=2, d_inner=16)), "mems"),
        (lambda: hf.FNetModel(hf.FNetConfig(**NARROW)), "takes no attention_mask"),
        (lambda: hf.BigBirdModel(hf.BigBirdConfig(**NARROW, **TOKENS, sep_token_id=3)), "original_full"),
        (lambda: MixesInItsLayers(copy.deepcopy(CONFIGS["bert"])), "depend on the padding: last_hidden_state"),
        (lambda: AveragesItsPadding(copy.deepcopy(CONFIGS["bert"])), "Its head reads the outputs at the padding"),
    ],
)
@in_groups
def test_a_model_that_reads_its_padding_is_refused_unchanged(build, cause):
    fine = hf.BertModel(copy.deepcopy(CONFIGS["bert"]))
    both = torch.nn.ModuleList([fine, build()])
    before = [(dict(vars(x)), getattr(getattr(x, "config", None), "_attn_implementation", 0)) for x in both.modules()]
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=cause):
        unpad(both)
    for module, (members, implementation) in zip(both.modules(), before, strict=True):
        assert vars(module).keys() == members.keys()
        assert module.training
        assert getattr(getattr(module, "config", None), "_attn_implementation", 0) == implementation


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="str"):
        unpad("bert-base-uncased")
    with pytest.raises(TypeError, match=r"such as its \.model"):
        unpad(SimpleNamespace(model=torch.nn.Linear(2, 2)))  # As a pipeline holds its own.
    with pytest.raises(ValueError, match="holds no transformers model"):
        unpad(torch.nn.Linear(2, 2))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=7), st.integers(0, 40))
def test_the_groups_cover_each_text_with_the_least_work(texts, cost):
    starts, ends = torch.tensor([sorted(x) for x in texts]).T
    needed = (torch.arange(20) >= starts[:, None]) & (torch.arange(20) < ends[:, None])
    groups = plan_groups(needed, needed.int().argmax(1), torch.zeros_like(starts), cost)
    covered = torch.zeros_like(needed)
    for group in groups:
        covered[group.rows[:, None], group.columns] = True
    assert sorted(torch.cat([x.rows for x in groups]).tolist()) == list(range(len(texts))) and covered[needed].all()
    lengths = sorted((ends - starts).clamp(min=2).tolist())
    cuts = (x for count in range(len(texts)) for x in itertools.combinations(range(1, len(texts)), count))
    works = (sum(cost + (b - a) * lengths[b - 1] for a, b in itertools.pairwise((0, *x, len(texts)))) for x in cuts)
    assert sum(cost + x.columns.numel() for x in groups) == min(works)


@pytest.mark.parametrize(("lengths", "expected"), [([9, 8, 7], [27]), ([400] + [9, 8] * 10, [400, 180])])
@torch.no_grad()
def test_a_batch_is_split_only_where_that_saves_more_than_a_call_costs(lengths, expected, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, mask = twins(name="mpnet")[0], torch.arange(512) < torch.tensor(lengths)[:, None]
    seen = tokens_seen(model)
    model(mask.long(), mask)
    assert seen == expected
