"""A user's own head on an unpadded model."""

import copy

import pytest
import torch
import transformers as hf
from model_checks import assert_close
from test_unpad import CONFIGS, NARROW, assert_same_gradients, batch, span, tokens_seen, twins
from torch import nn

import headwise
from headwise.transformers import unpad

pytestmark = pytest.mark.usefixtures("free_calls")


def last_of(x):
    return x[:, -1, :]


class Holder(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.bert, self.read, self.position = hf.BertModel(copy.deepcopy(CONFIGS["bert"])), read, -1

    def forward(self, input_ids, attention_mask):
        return self.read(self, self.bert(input_ids, attention_mask)[0].tanh())


@pytest.mark.parametrize(
    ("read", "ends"),
    [
        (lambda _, x: x[:, 0], [0]),
        (lambda _, x: x[:, :1], [0]),
        (lambda _, x: x.select(1, 0), [0]),
        (lambda _, x: last_of(x), [-1]),
        (lambda self, x: x[:, self.position], [-1]),
        (lambda _, x: x[..., 0, :] * x[:, -1], [0, -1]),
    ],
)
def test_a_module_around_the_model_reads_the_stock_ends_and_pays_for_no_others(read, ends, is_packed):
    stock = Holder(read).eval()
    ours = unpad(copy.deepcopy(stock))
    seen = tokens_seen(ours)
    for padding in ("left", "right"):
        inputs = batch(padding)
        seen.clear()
        outputs = [model(**inputs) for model in (ours, stock)]
        assert_close(*outputs)
        sum(x.sum() for x in outputs).backward()
        shown = inputs["attention_mask"].bool()
        shown[:, ends] = True
        # BERT's pooler reads the first.
        assert sum(seen) == (shown.sum() + (~shown[:, 0]).sum() if is_packed else span(shown, from_first=False))
        assert torch.equal(ours.bert(**inputs)[0].any(-1), shown)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("read", [lambda _, x: x.mean(1), lambda _, x: {"mixed": x + x.roll(-1, 1)}])
def test_a_module_that_reads_other_padding_is_refused_unchanged(read):
    holder = Holder(read)
    with pytest.raises(ValueError, match="cannot unpad Holder: it reads its model's outputs at the padding"):
        unpad(holder)
    assert not any("forward" in vars(x) for x in holder.modules()) and holder.training


@pytest.mark.parametrize("read", [lambda _, x: x.flatten(0, 1), lambda _, x: x.mT, lambda _, x: x[:, 1:9].mean(1)])
def test_a_module_may_rearrange_its_tokens_and_read_the_start_of_a_text(read):
    assert "forward" in vars(unpad(Holder(read)).bert)


def test_a_module_that_reads_no_end_sees_zeros():
    ours = unpad(Holder(lambda _, x: x[:, :, 0]).eval())
    for inputs in (batch("left"), batch("right")):
        assert torch.equal(ours(**inputs) != 0, inputs["attention_mask"].bool())


@pytest.mark.parametrize("settings", [{"pooling_mode": "cls"}, {"pooling_mode_cls_token": True}])
def test_a_sentence_transformer_pools_the_stock_first_token(settings):
    pooling = type("Pooling", (nn.Module,), {"__module__": "sentence_transformers.models"})()
    vars(pooling).update(settings)
    stock, inputs = twins()[1], batch("left")
    ours, _ = unpad(nn.ModuleList([copy.deepcopy(stock), pooling]))
    assert_close(ours(**inputs)[0][:, 0], stock(**inputs)[0][:, 0])


class First(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = hf.BertModel(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        return self.bert(input_ids, attention_mask)[0][:, 0]


class Last(First):
    def forward(self, input_ids, attention_mask=None, return_dict=None):
        return self.bert(input_ids, attention_mask)[0][:, -1]


class OwnNames(First):
    def forward(self, ids, mask):
        return self.bert(ids, mask)[0][:, 0]


@pytest.mark.parametrize("kind", [First, Last, OwnNames])
def test_a_subclass_needs_no_further_keywords(kind, is_packed):
    stock = kind(copy.deepcopy(CONFIGS["bert"])).eval()
    ours = unpad(copy.deepcopy(stock))
    seen = tokens_seen(ours)
    for inputs in (batch("left"), batch("right")):
        assert_close(ours(*inputs.values()), stock(*inputs.values()))
    assert max(seen) < 48 if is_packed else sum(seen) == (32 + 48 if kind is Last else 48 + 23)


@pytest.mark.parametrize(("kind", "config"), [(hf.CLIPModel, hf.CLIPConfig), (hf.SiglipModel, hf.SiglipConfig)])
@torch.no_grad()
def test_a_refusal_names_the_text_tower_that_works(kind, config):
    stock = kind(config(text_config=NARROW, vision_config=NARROW | {"image_size": 8, "patch_size": 4})).eval()
    ours, inputs = copy.deepcopy(stock), batch() | {"pixel_values": torch.randn(2, 3, 8, 8)}
    with pytest.raises(ValueError, match=r"unpad its text tower, model\.text_model, instead"):
        unpad(ours)
    unpad(ours.text_model)
    assert_close(ours(**inputs).text_embeds, stock(**inputs).text_embeds)


def test_the_warning_for_left_padded_labels_names_the_first_real_token():
    (ours, stock), inputs = twins(hf.AutoModelForCausalLM, "llama"), batch("left")
    stock.set_attn_implementation("sdpa")
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
    with pytest.warns(UserWarning, match="first real token"):
        assert_close(ours(**inputs).loss, stock(**inputs).loss)


def test_the_status_says_when_groups_must_compute_the_padding(in_groups):
    assert "padding on the right" in headwise.status(unpad(Last(copy.deepcopy(CONFIGS["bert"])))).with_host


class PassesOn(hf.BertModel):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)[0] * 2


def test_a_subclass_that_passes_its_arguments_on(is_packed):
    stock, inputs = PassesOn(copy.deepcopy(CONFIGS["bert"])).eval(), batch()
    ours = unpad(copy.deepcopy(stock))
    seen = tokens_seen(ours)
    assert_close(ours(*inputs.values()), stock(**inputs) * inputs["attention_mask"][..., None])
    assert seen == ([22] if is_packed else [16, 5, 2])
