"""Comparisons of a transformers model under "headwise" with the same under "eager"."""

import copy

import torch

import headwise
import headwise.transformers


def twins(load):
    """`load(attn_implementation=...)` twice, with the same weights."""
    models = []
    for implementation in ("headwise", "eager"):
        torch.manual_seed(0)
        models.append(load(attn_implementation=implementation).eval())
    return models


def random_twins(model_class, config):
    return twins(lambda **arguments: model_class.from_config(copy.deepcopy(config), **arguments))


def padded_tokens(side, length=20):
    mask = torch.arange(length) < torch.tensor([[length], [length // 2], [length - 3]])
    return {
        "input_ids": torch.randint(5, 90, (3, length)),
        "attention_mask": (mask if side == "right" else mask.flip(1)).long(),
    }


def assert_close(ours, eager, tolerance=2e-5):
    assert ours.shape == eager.shape
    assert (ours - eager).abs().max() <= tolerance * eager.abs().max()


@torch.no_grad()
def assert_same_outputs(models, inputs, kernel_calls, keep=None):
    before = headwise.call_counts()["forward"]
    ours, eager = (model(**inputs)[0] for model in models)
    assert headwise.call_counts()["forward"] - before == kernel_calls
    assert_close(*((ours, eager) if keep is None else (ours[keep.bool()], eager[keep.bool()])))


def assert_same_generation(models, inputs, **settings):
    before = headwise.call_counts()["forward"]
    settings |= {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, eager = (model.generate(**inputs, **settings) for model in models)
    assert headwise.call_counts()["forward"] - before >= 8
    assert torch.equal(ours["sequences"], eager["sequences"])
    assert_close(torch.stack(ours["logits"]), torch.stack(eager["logits"]))


def assert_same_fine_tuning(models, inputs, rate):
    """Twenty steps in eval mode, which turns dropout off."""
    curves = []
    before = headwise.call_counts()["backward"]
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        curves.append([])
        for _ in range(20):
            loss = model(**inputs).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert headwise.call_counts()["backward"] - before >= 20
    assert curves[0][-1] < 0.9 * curves[0][0]
    torch.testing.assert_close(*map(torch.tensor, curves), atol=1e-3, rtol=1e-3)
