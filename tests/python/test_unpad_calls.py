"""An unpadded model among other models, heads, losses and tools."""

import contextvars
import copy
import functools
import threading
from collections import namedtuple

import pytest
import torch
import transformers as hf
from model_checks import assert_close
from test_unpad import CONFIGS, assert_same_gradients, batch, computed, tokens_seen, twins
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import headwise
from headwise.transformers import unpad

pytestmark = pytest.mark.usefixtures("free_calls")
Pair = namedtuple("Pair", ["query", "document"])


def mask_of(*lengths):
    return (torch.arange(16) < torch.tensor(lengths)[:, None]).long()


def both(model_class, config=CONFIGS["bert"]):
    stock = model_class(copy.deepcopy(config)).eval()
    return unpad(copy.deepcopy(stock)), stock


class DualEncoder(hf.BertPreTrainedModel):
    """Both texts go through one encoder, and then through one projection onto the vocabulary."""

    def __init__(self, config):
        super().__init__(config)
        self.bert, self.head = hf.BertModel(config), nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask, document=None, encoded=None, **_):
        query = self.bert(input_ids, attention_mask)[0]
        if document is not None:
            encoded = self.bert(**document)[0]
        return Pair(self.head(query), self.head(query if encoded is None else encoded))


@torch.no_grad()
def test_two_texts_in_one_call_keep_their_own_tokens(is_packed):
    (ours, stock), ids = both(DualEncoder), batch()["input_ids"]
    seen = tokens_seen(ours)
    short, long, full, fewer = mask_of(3, 5, 2), mask_of(9, 16, 4), mask_of(16, 16, 16), mask_of(7, 1)
    for masks in ((short, long), (long, short), (short, full), (full, short), (short, fewer), (short, short)):
        document = {"input_ids": ids.flip(1)[: len(masks[1])], "attention_mask": masks[1]}
        seen.clear()
        actual, expected = (model(ids, masks[0], document) for model in (ours, stock))
        assert type(actual) is Pair and sum(seen) == sum(computed(x, is_packed) for x in masks)
        for x, y, mask in zip(actual, expected, masks, strict=True):
            assert_close(x[mask == 1], y[mask == 1])
    encoded = torch.randn(3, 16, 32)
    assert_close(*(model(ids, short, encoded=encoded).document for model in (ours, stock)))
    assert not ours(ids, short).query[short == 0].any()


@pytest.mark.parametrize("caller", ["a hook", "a thread", "a task that starts later"])
@pytest.mark.parametrize("callee", ["another model", "another model's head", "the same model", "its encoder"])
@torch.no_grad()
def test_calls_do_not_meet(callee, caller):
    (ours, stock), inputs = twins(hf.AutoModelForMaskedLM), batch()
    other, ids, mask = copy.deepcopy(ours), inputs["input_ids"].flip(1), mask_of(2, 16, 9)
    states = torch.randn(3, 16, 32)
    model, call = {
        "another model": (other, lambda x: x(ids, mask)[0]),
        "another model's head": (other, lambda x: x.cls(states)),
        "the same model": (ours, lambda x: x(ids, mask)[0]),
        "its encoder": (ours, lambda x: x.bert(ids, mask)[0]),
    }[callee]
    alone, results, later = call(model), [], []

    def run():
        results.append(call(model))

    def interrupt(*_):
        hook.remove()
        if caller == "a hook":
            run()
        elif caller == "a thread":
            (thread := threading.Thread(target=run)).start()
            thread.join()
        else:
            later.append(contextvars.copy_context())

    hook = ours.bert.encoder.layer[1].output.register_forward_hook(interrupt)
    logits, real = ours(**inputs).logits, inputs["attention_mask"].bool()
    for context in later:
        context.run(run)
    assert_close(logits[real], stock(**inputs).logits[real])
    assert not logits[~real].any()
    assert_close(results[0], alone)


@torch.no_grad()
def test_a_capture_of_another_model_leaves_this_one_in_groups():
    model = twins(name="mpnet")[0]
    with headwise.capture(copy.deepcopy(model)):
        seen = tokens_seen(model)
        model(batch()["input_ids"], mask_of(16, 5, 2))
    assert seen == [16, 5, 2]


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize("name", ["bert", "llama"])
@torch.no_grad()
def test_the_padding_is_never_an_answer(name, return_dict):
    ours, stock = twins(hf.AutoModelForQuestionAnswering, name)
    for model in (ours, stock):  # Every real token then scores under 0, and under a state of zeros.
        model.qa_outputs.register_forward_hook(lambda _, given, x: x - 5 - given[0].norm(dim=-1, keepdim=True))
    for padding in ("right", "left", "scattered"):
        inputs = batch(padding) | {"return_dict": return_dict}
        real = inputs["attention_mask"].bool()
        for x, y in zip(ours(**inputs)[:2], stock(**inputs)[:2], strict=True):
            assert_close(x[real], y[real])
            assert_close(x.softmax(1), y.where(real, -torch.inf).softmax(1))


class TokenRegression(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = hf.BertModel(config)
        self.post_init()

    def forward(self, input_ids, attention_mask, score_labels=None, **_):
        scores = self.bert(input_ids, attention_mask)[0][..., :2]
        return scores if score_labels is None else ((scores - score_labels).square().mean(), scores)


BART = hf.BartConfig(
    vocab_size=100, d_model=32, decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=32, use_cache=False
)


def label_at(row, position):
    labels = torch.full((3, 16), -100)
    labels[0, 8], labels[row, position] = 1, 1
    return labels


@pytest.mark.parametrize(
    ("kind", "padding", "labels", "reads_padding"),
    [
        ("shifted", "right", {"labels": label_at(1, 5)}, False),
        ("shifted", "right", {"labels": label_at(1, 6)}, True),
        ("shifted", "left", {"labels": label_at(0, 4)}, True),
        ("shifted", "right", {"labels": label_at(0, 0), "shift_labels": label_at(1, 5)}, True),
        ("shifted", "left", {"labels": label_at(0, 5), "shift_labels": label_at(0, 4)}, False),
        ("shifted", "right", {"labels": torch.ones(3, 4).long(), "logits_to_keep": 4}, True),
        ("unshifted", "right", {"labels": label_at(1, 5)}, True),
        ("unshifted", "right", {"labels": label_at(1, 15)}, True),
        ("unshifted", "left", {"labels": label_at(0, 4)}, False),
        ("masked", "right", {"labels": label_at(1, 5).flatten()}, True),
        ("regression", "right", {"score_labels": torch.ones(3, 16, 2)}, True),
        ("whole text", "right", {"labels": torch.ones(3, 16)}, False),
    ],
)
@torch.no_grad()
def test_the_loss_is_the_stock_one_and_runs_padded_only_if_it_must(kind, padding, labels, reads_padding, is_packed):
    ours, stock = {
        "shifted": lambda: twins(hf.AutoModelForCausalLM, "llama"),
        "unshifted": lambda: both(hf.BartForCausalLM, BART),
        "masked": lambda: twins(hf.AutoModelForMaskedLM),
        "regression": lambda: both(TokenRegression),
        "whole text": lambda: twins(hf.AutoModelForSequenceClassification, num_labels=16),
    }[kind]()
    stock.set_attn_implementation("sdpa")  # Under eager, a token that sees no key reads them all.
    inputs, seen = batch(padding) | labels, tokens_seen(ours)
    if reads_padding:
        with pytest.warns(UserWarning, match="predicted from a padding token"):
            loss = ours(**inputs)[0]
    else:
        loss = ours(**inputs)[0]
    assert sum(seen) == (48 if reads_padding else computed(inputs["attention_mask"], is_packed, kind != "unshifted"))
    assert_close(loss, stock(**inputs)[0], 1e-6)


@torch.no_grad()
def test_generation_goes_on_from_a_padding_token_as_in_the_stock_model(is_packed):
    models, inputs = twins(hf.AutoModelForCausalLM, "llama"), batch("right")
    settings = {"max_new_tokens": 2, "use_cache": False, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(torch.stack(model.generate(**inputs, **settings).logits) for model in models))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@torch.no_grad()
def test_a_dynamically_quantized_model_is_unpadded(dtype):
    first, stock = twins(initializer_range=0.2)
    quantized = functools.partial(torch.ao.quantization.quantize_dynamic, qconfig_spec={nn.Linear}, dtype=dtype)
    ours, inputs = unpad(quantized(stock)), batch()
    assert torch.equal(ours(**inputs)[0], quantized(first)(**inputs)[0])
    real = inputs["attention_mask"].bool()
    errors = [(x(**inputs)[0] - stock(**inputs)[0])[real].norm() for x in (ours, quantized(stock))]
    assert errors[0] < 1.5 * errors[1] and not ours(**inputs)[0][~real].any()
    stock.encoder.layer[1].intermediate.intermediate_act_fn = nn.Softmax(1)
    with pytest.raises(ValueError, match="depend on the padding"):
        unpad(quantized(stock))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_trial_leaves_the_ranges_of_quantization_alone():
    model = hf.BertModel(copy.deepcopy(CONFIGS["bert"]))
    part = model.encoder.layer[0].intermediate
    part.dense = nn.Sequential(part.dense, torch.ao.quantization.FakeQuantize())
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(unpad(model).state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("storing", [lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()), torch.Tensor.cpu])
@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "wrapped before", "wrapped after"])
def test_checkpointing_under_a_hook_that_offloads(way, storing, is_packed):
    stock = hf.BertModel(copy.deepcopy(CONFIGS["bert"]), add_pooling_layer=False).train()
    for module in stock.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    ours, inputs = copy.deepcopy(stock), batch("left")
    if way != "wrapped before":
        unpad(ours)
    if way.startswith("wrapped"):
        apply_activation_checkpointing(ours, check_fn=lambda x: type(x).__name__ == "BertLayer")
    else:
        ours.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    if way == "wrapped before":
        unpad(ours)
    seen, real = tokens_seen(ours), inputs["attention_mask"].bool()
    for model in (ours, stock):
        with torch.autograd.graph.saved_tensors_hooks(storing, lambda x: x):
            states = model(**inputs)[0]
        states[real][:, 0].sin().sum().backward()
    assert sum(seen) == 2 * computed(real, is_packed)
    assert_same_gradients(ours, stock)
    assert_close(copy.deepcopy(ours)(**inputs)[0][real], states[real])


def test_the_caller_may_fill_its_mask_again_before_the_backward_pass(is_packed):
    models, inputs = twins(hf.AutoModelForTokenClassification), batch()
    for model in models:
        mask = inputs["attention_mask"].bool()
        loss = model(inputs["input_ids"], mask).logits[mask.clone()].square().sum()
        mask.fill_(True)
        loss.backward()
    assert_same_gradients(*models)


def test_a_hooks_own_error_reaches_the_caller(is_packed):
    model = twins()[0]
    model.encoder.layer[1].output.register_forward_hook(lambda *_: int("nothing"))
    with pytest.raises(ValueError, match="nothing"):
        model(**batch())
