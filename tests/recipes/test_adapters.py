"""`unpad` with PEFT's adapters and accelerate's offloading. `make test-recipes` installs both."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers as hf

from headwise.transformers import unpad

SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients(monkeypatch):
    # The batch of so small a model would not be worth splitting.
    monkeypatch.setattr("headwise.transformers._unpad.split.call_cost", lambda _: 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def batch(*lengths):
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(10, 99, mask.shape) * mask, "attention_mask": mask}


def assert_unpadded(actual, expected, inputs):
    torch.testing.assert_close(actual, expected * inputs["attention_mask"][..., None], atol=1e-5, rtol=0)


@pytest.mark.parametrize("is_unpadded_first", [False, True])
def test_an_adapter_for_each_row(is_unpadded_first):
    base, models = hf.BertModel(hf.BertConfig(**SIZES)), []
    settings = {"init_lora_weights": False, "target_modules": ["query", "value"], "layers_to_transform": [1]}
    for model in (unpad(copy.deepcopy(base)) if is_unpadded_first else copy.deepcopy(base), base):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(**settings), "one"))
        models[-1].add_adapter("two", peft.LoraConfig(**settings))
        models[-1].eval()
    ours, stock = models[0] if is_unpadded_first else unpad(models[0]), models[1]
    inputs, names, lengths = batch(5, 12, 8, 5), ["one", "two", "__base__", "two"], []
    ours.encoder.layer[0].output.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    assert_unpadded(*(model(**inputs, adapter_names=names)[0] for model in (ours, stock)), inputs)
    assert lengths == [12, 8, 5]
    assert_unpadded(ours(**inputs)[0], stock(**inputs)[0], inputs)


def test_an_adapter_that_starts_at_a_token():
    """Its place counts from the padded end, so it must move when the padding is cut off."""
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "alora_invocation_tokens": [5]}
    config = hf.LlamaConfig(**SIZES, use_cache=False)
    stock = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(**settings)).eval()
    ours, inputs = unpad(copy.deepcopy(stock)), batch(8, 12, 4)
    inputs["input_ids"][:2, 5] = 5
    assert_unpadded(ours(**inputs).logits, stock(**inputs).logits, inputs)


@pytest.mark.parametrize("order", [["unpad", "offload"], ["offload", "unpad"], ["unpad", "offload", "unpad"]])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_offloaded_weights(order, mode):
    stock = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False)).eval()
    ours, inputs = copy.deepcopy(stock), batch(12, 5, 8)
    for step in order:
        unpad(ours) if step == "unpad" else accelerate.cpu_offload(ours, "cpu")
    with mode():
        assert_unpadded(ours(**inputs).logits, stock(**inputs).logits, inputs)
    assert all(x.is_meta for x in ours.parameters())
