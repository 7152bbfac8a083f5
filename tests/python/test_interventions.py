"""Replacing heads, patching and rollout, against plain PyTorch hooks on `eager`."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from networks import network
from small_models import built, saved

import headwise

CLEAN, CORRUPT = (torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(seed)) for seed in (1, 2))
LOADERS = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}


def twins(name):
    return (built(name, kind, LOADERS.get(name, transformers.AutoModelForCausalLM)) for kind in ("headwise", "eager"))


def inputs(name, ids):
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :4]} if name == "t5" else {})


def difference(output):
    return (output.logits[:, -1, 3] - output.logits[:, -1, 7]).mean()


@contextmanager
def hooked(eager, change=lambda layer, heads: heads):
    """Gives what each output projection gets, as [batch, tokens, heads, size], after `change`."""
    ends, seen = ("attn.c_proj", "o_proj", "Attention.o", "attention.output.dense"), {}

    def hook(layer, x):
        seen[layer] = change(layer, x.unflatten(-1, (4, -1)).clone())
        return seen[layer].flatten(-2)

    projections = [module for name, module in eager.named_modules() if name.endswith(ends)]
    handles = [x.register_forward_pre_hook(lambda _, given, n=n: hook(n, given[0])) for n, x in enumerate(projections)]
    yield seen
    for handle in handles:
        handle.remove()


def replacing(layer, head, source, places=slice(None)):
    def change(number, heads):
        if number == layer:
            heads[:, places, head] = source(heads)[:, places, head]
        return heads

    return change


def mean_of(heads):
    return heads.mean((0, 1), keepdim=True).expand_as(heads)


def test_each_heads_parts_can_be_read():
    model, eager = twins("llama")
    with headwise.capture(model, values=True) as seen, hooked(eager) as expected:
        model(CLEAN), eager(CLEAN)
    q, k, v, output = (part(1, sample=1) for part in (seen.queries, seen.keys, seen.values, seen.outputs))
    np.testing.assert_allclose(output, expected[1][1].detach().transpose(0, 1), atol=1e-6)
    np.testing.assert_allclose(headwise.attention(q, k, v, causal=True), output, atol=1e-6)
    with headwise.capture(model) as seen:
        model(CLEAN)
    with pytest.raises(ValueError, match="values=True"):
        seen.outputs(0)


@pytest.mark.parametrize("positions", [None, [-1], [0, 3]])
def test_a_head_is_replaced(positions):
    model, eager = twins("gpt2")
    with headwise.capture(model, values=True) as other, hooked(eager) as clean:
        model(CLEAN), eager(CLEAN)
    vector = torch.arange(8.0)
    for source, expected in (
        ("mean", mean_of),
        (other, lambda _: clean[1]),
        (0, torch.zeros_like),
        (vector.tolist(), vector.expand_as),
        (clean[1][:, :, 2], lambda _: clean[1]),
    ):
        with headwise.capture(model, replace={(1, 2): source}, positions=positions):
            logits = model(CORRUPT).logits
        with hooked(eager, replacing(1, 2, expected, positions or slice(None))):
            torch.testing.assert_close(logits, eager(CORRUPT).logits, atol=1e-4, rtol=0)
        assert not torch.allclose(logits, model(CORRUPT).logits, atol=1e-3)


def test_a_mean_leaves_padding_out_and_positions_go_on_in_generation():
    model, _ = twins("llama")
    with headwise.capture(model, replace={(0, 1): "mean"}):
        alone = model(CLEAN[:1, :3]).logits
        torch.testing.assert_close(model(CLEAN[:1], attention_mask=(torch.arange(6) < 3)[None]).logits[:, :3], alone)
    with headwise.capture(model, replace={(0, 1): 0}, positions=[-1, 7], steps=True, values=True) as seen:
        model.generate(CLEAN[:1], max_new_tokens=4, min_new_tokens=4)
    assert np.flatnonzero(~seen.outputs(0)[1].any(-1)).tolist() == [5, 7]


@pytest.mark.parametrize("kind", ["layer", "model"])
def test_our_own_heads_are_replaced(kind):
    """With every head of the only layer replaced, the output is that of the other run."""
    layer = headwise.MultiHeadAttention(4, 2, dtype="float64")
    ours = headwise.Model(network("Dense(4) MultiHeadAttention(2)", "(5, 4)"))
    model, run = (layer, layer) if kind == "layer" else (ours, ours.predict)
    first, second = np.random.default_rng(0).normal(size=(2, 3, 5, 4))
    with headwise.capture(model, values=True) as other:
        expected = run(first)
    np.testing.assert_allclose(other.weights(0) @ other.values(0), other.outputs(0), atol=1e-6)
    with headwise.capture(model, replace={(0, 0): other, (0, 1): other}, positions=[1, -1]):
        mixed = run(second)
    np.testing.assert_allclose(mixed, np.where(np.isin(range(5), [1, 4])[:, None], expected, run(second)), atol=1e-6)
    with headwise.capture(model, replace={(0, 0): "mean", (0, 1): "mean"}):
        flat = run(first)
    np.testing.assert_allclose(flat, np.broadcast_to(expected.mean((0, 1)), flat.shape), atol=1e-6)
    effects = headwise.patch(model, np.sum, first, second)
    assert effects.grid("effect").sum() == pytest.approx(effects.clean - effects.corrupt, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replace": {(0, 9): 0}}, "replace names head 9 of layer 0"),
        ({"replace": {(7, 0): 0}}, "replace names layer 7"),
        ({"replace": {(0, 0): "median"}}, "'median'"),
        ({"replace": [(0, 0)]}, "expected a dict"),
        ({"replace": {(0, 0): np.ones(3)}}, r"shape \[3\], which does not fit"),
        ({"replace": {(0, 0): 0}, "positions": 6}, "positions holds 6, and layer 0 had 6 tokens"),
        ({"replace": {(0, 0): 0}, "positions": [-7]}, "positions holds -7"),
        ({"positions": [1]}, "where `replace` acts"),
        ({"replace": "shorter"}, "6 tokens here, and 4 in the other run"),
        ({"replace": "shorter", "positions": [5]}, "none at 5"),
        ({"replace": "bare"}, "values=True"),
    ],
)
def test_a_replacement_that_cannot_happen_is_an_error(options, message):
    model = built("llama")
    if isinstance(options.get("replace"), str):
        with headwise.capture(model, values=options["replace"] == "shorter") as other:
            model(CLEAN[:, :4])
        options = options | {"replace": {(0, 0): other}}
    with pytest.raises((ValueError, TypeError), match=message), headwise.capture(model, **options):
        model(CLEAN)


@pytest.mark.parametrize("against", ["corrupt", "last token", "mean", "zero"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_patching_matches_hooks(name, against):
    model, eager = twins(name)
    clean, corrupt = inputs(name, CLEAN), inputs(name, CORRUPT)
    ablates, places = against in ("mean", "zero"), [-1] if against == "last token" else slice(None)
    options = {"ablation": against} if ablates else {"corrupt": corrupt, "positions": [-1] * (places == [-1]) or None}
    with hooked(eager) as sources:
        eager(**clean)
    sources = {n: {"mean": mean_of(x), "zero": x * 0}.get(against, x).detach() for n, x in sources.items()}
    run, sign = (clean, -1) if ablates else (corrupt, 1)
    with hooked(eager) as own:
        base = difference(eager(**run))
    gradients = torch.autograd.grad(base, list(own.values()))
    expected = {
        "attribution": [
            ((sources[n] - own[n]) * x)[:, places].sum((0, 1, 3)).tolist() for n, x in enumerate(gradients)
        ],
        "exact": np.zeros((len(own), 4)),
    }
    for layer, head in np.ndindex(len(own), 4):
        with hooked(eager, replacing(layer, head, lambda _, layer=layer: sources[layer], places)):
            expected["exact"][layer, head] = (difference(eager(**run)) - base).item()
    assert np.abs(expected["exact"]).max() > 0.01
    model.requires_grad_(name == "gpt2")
    for method, effects in expected.items():
        found = headwise.patch(model, difference, clean, method=method, **options)
        np.testing.assert_allclose(found.grid("effect"), sign * np.array(effects), atol=1e-4)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_patch_names_what_is_wrong():
    model, eager = twins("gpt2")
    for arguments, options, message in (
        ((eager, difference, CLEAN), {}, "no attention of the model ran"),
        ((model, lambda output: output.logits[:, 0, 0], CLEAN), {}, "metric gave 2 numbers"),
        ((model, lambda output: difference(output).item(), CLEAN), {"method": "attribution"}, "no gradient"),
        ((model, difference, CLEAN, CORRUPT[:, :3]), {}, "inputs of one length"),
        ((model, difference, CLEAN), {"method": "fast"}, "method is 'fast'"),
    ):
        with pytest.raises(ValueError, match=message):
            headwise.patch(*arguments, **options)
    with pytest.raises(ValueError, match=r"call model\.eval"):
        headwise.patch(model.train(), difference, CLEAN)


def mixing(maps):
    return maps[0].detach().double().mean(0) / 2 + torch.eye(maps.shape[-1]) / 2


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bert", "t5"])
def test_rollout_is_the_product_of_eagers_maps(name, calls):
    model, eager = twins(name)
    maps = eager(**inputs(name, CLEAN), output_attentions=True)
    product = torch.eye(6).double()
    for layer in maps.encoder_attentions if name == "t5" else maps.attentions:
        product = mixing(layer) @ product
    if name == "t5":
        product = maps.cross_attentions[0][0].detach().double().mean(0) / 2 @ product
    with headwise.capture(model) as seen:
        model(**inputs(name, CLEAN))
    for position, row in ((None, 0 if name == "bert" else -1), (2, 2), (-2, -2)):
        np.testing.assert_allclose(seen.rollout(position), product[row], atol=1e-6)
    assert calls()[2] == 0
    with pytest.raises(ValueError, match="position is 9"):
        seen.rollout(9)


def test_rollout_refuses_layers_on_other_tokens():
    with headwise.capture(None) as seen:
        for length in (3, 5):
            headwise.attention(*[np.ones((length, 2))] * 3)
    with pytest.raises(ValueError, match="call 1 has 5 queries"):
        seen.rollout()
    assert seen.rollout(layers=[1]).tolist() == pytest.approx([0.6, 0.1, 0.1, 0.1, 0.1])
    with headwise.capture(None) as seen:
        for windows in (4, 1):
            headwise.attention(*[np.ones((windows, 1, 3, 2))] * 3)
    with pytest.raises(ValueError, match="has 1 entries, not 4"):
        seen.rollout()


def test_the_heads_command_scores_eagers_maps(cli):
    from headwise._inspect.roles import repeated_tokens

    found = json.loads(cli("heads", saved("gpt2", bos_token="w1"), "--length", 7, "--samples", 2, "--json").out)
    ids = torch.tensor(np.pad(repeated_tokens(range(2, 50), 7, 2, 0), [(0, 0), (1, 0)], constant_values=1))
    maps = list(twins("gpt2"))[1](ids, output_attentions=True).attentions[2][:, 3].detach().mean(0).numpy()
    second = np.arange(8, 15)
    assert found[-1] == {
        "layer": 2,
        "head": 3,
        "name": "h.2.attn",
        "part": "decoder",
        "previous": pytest.approx(maps.diagonal(-1).sum() / 15, abs=1e-6),
        "duplicate": pytest.approx(maps[second, second - 7].mean(), abs=1e-6),
        "induction": pytest.approx(maps[second, second - 6].mean(), abs=1e-6),
        "first": pytest.approx(maps[:, 0].mean(), abs=1e-6),
    }
    best = max(found, key=lambda head: head["induction"])
    printed = cli("heads", "gpt2", "--length", 7, "--samples", 2, "-o", "grid.svg").out
    assert f"induction  {best['layer']}.{best['head']} " in printed and "<svg" in Path("grid.svg").read_text()
    assert "room for two copies of 31" in cli("heads", "gpt2", "--length", 40, status=2).err
    Path("ours.neural").write_text(network("Embedding(9, 4) MultiHeadAttention(2)", "(9,)"))
    for model, count in ((saved("t5", LOADERS["t5"]), 12), ("ours.neural", 2)):
        assert len(json.loads(cli("heads", model, "--json").out)) == count
    grid = [line.split() for line in cli("heads", "t5").out.splitlines()[-3:]]
    assert [line[:2] for line in grid] == [["encoder", "0"], ["decoder", "1"], ["cross-attention", "2"]]


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_the_patch_command(cli, name):
    saved(name, LOADERS.get(name, transformers.AutoModelForCausalLM), mask_token="w9")
    command = ["patch", name, "--clean", "w4 w5 w9", "--corrupt", "w6 w5 w9", "--answer", "w3", "--against", "w7"]
    extra = {"decoder_input_ids": torch.tensor([[0]])} if name == "t5" else {}
    clean, corrupt = ({"input_ids": torch.tensor([[first, 5, 9]])} | extra for first in (4, 6))
    for method in ("exact", "attribution"):
        expected = headwise.patch(next(twins(name)), difference, clean, corrupt, method=method)
        found = json.loads(cli(*command, "--method", method, "--json").out)
        assert [row["effect"] for row in found] == pytest.approx([row["effect"] for row in expected], abs=1e-5)
    assert f"is {expected.clean:.2f} on the clean text" in cli(*command, "--position", -1, "-o", "a.pdf").out
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    shown = [word for word in cli(*command).out.partition("By head")[2].split() if word.lstrip("-").startswith("0.")]
    assert shown and all(float(word) != 0 for word in shown)
    assert "must line up" in cli(*(x.replace("w6 w5 w9", "w1") for x in command), status=2).err
    assert "--answer must be one token" in cli(*(x.replace("w3", "w1 w2") for x in command), status=2).err
    assert "--corrupt is given 2 times" in cli(*command, "--corrupt", "w1", status=2).err


def test_commands_say_what_they_take(cli):
    assert "takes a model of ours" in cli("worksheet", "--model", "openai-community/gpt2", status=2).err
