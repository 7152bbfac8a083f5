"""A capture records and changes its own model, in its own block, and nothing else."""

import asyncio
import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from networks import network, random_data
from small_models import built
from test_unpad import assert_same_gradients, batch, twins
from torch.utils.checkpoint import checkpoint

import headwise

IDS, OTHER_IDS = torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([[9, 8, 7]])
HEAD = [(0, 1)]


def run(model, ids=IDS):
    if isinstance(model, headwise.Model):
        return model.predict(ids.numpy())
    if isinstance(model, headwise.MultiHeadAttention):
        return model(np.eye(8)[ids[0]])
    return model(ids)[0].detach().numpy()


def changed(model, ids=IDS, **options):
    with headwise.capture(model, **(options or {"silence": HEAD})):
        result = run(model, ids)
    assert not np.allclose(result, run(model, ids), atol=1e-4)
    return result


KINDS = {
    "transformers": lambda: built("bert"),
    "layer": lambda: headwise.MultiHeadAttention(8, 2),
    "model": lambda: headwise.Model(network("Embedding(9, 4) MultiHeadAttention(2)", "(5,)")),
}


@pytest.mark.parametrize("other_kind", KINDS)
@pytest.mark.parametrize("kind", KINDS)
def test_other_models_and_plain_calls_are_left_alone(kind, other_kind):
    model, other, ones = KINDS[kind](), KINDS[other_kind](), np.ones((2, 3, 2))
    expected = [run(other), ones, changed(model), run(other)]
    with headwise.capture(model, HEAD) as seen:
        actual = [run(other), headwise.attention(ones, ones, ones), run(model), run(other)]
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x, y)
    assert len(seen.layers) == (2 if kind == "transformers" else 1)

    expected = [changed(other, silence=[(0, 0)]), changed(model)]
    with headwise.capture(model, HEAD), headwise.capture(other, [(0, 0)], values=True) as inner:
        actual = [run(other), run(model)]
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x, y)
    assert inner.outputs(0).any((1, 2)).tolist()[:2] == [False, True]


def test_another_model_of_ours_may_train():
    model, other = KINDS["layer"](), headwise.Model(network("MultiHeadAttention(2) Dense(3)", "(5, 4)"))
    before = other.get_weights()
    with headwise.capture(model, HEAD):
        other.train(random_data(other, 8), epochs=1)
        run(model)
    assert any((x != before[name]).any() for name, x in other.get_weights().items())


@pytest.mark.parametrize("callee", ["a copy", "itself"])
def test_a_call_in_a_hook_does_not_shift_the_layers(callee):
    model, options, results = built("gpt2"), {"replace": {(2, 1): "mean"}}, []
    expected = [changed(model, OTHER_IDS, **options) if callee == "itself" else run(model, OTHER_IDS)]
    expected.append(changed(model, **options))

    def interrupt(*_):
        hook.remove()
        results.append(run(other, OTHER_IDS))

    with headwise.capture(model, **options) as seen:
        other = model if callee == "itself" else copy.deepcopy(model)
        hook = model.h[0].register_forward_hook(interrupt)
        results.append(run(model))
    for x, y in zip(results, expected, strict=True):
        np.testing.assert_array_equal(x, y)
    assert [seen.weights(layer).shape for layer in range(len(seen.layers))] == [(4, 5, 5)] * 3


def test_a_run_after_ctrl_c_is_recorded():
    model = built("gpt2")

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    expected, hook = changed(model), model.h[1].register_forward_hook(interrupt)
    with headwise.capture(model, HEAD) as seen:
        with pytest.raises(KeyboardInterrupt):
            run(model, OTHER_IDS)
        np.testing.assert_array_equal(run(model), expected)
    assert [seen.weights(layer).shape for layer in range(len(seen.layers))] == [(4, 5, 5)] * 3


def test_every_way_into_a_module_counts():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return headwise.attention(x, x, x)

    class Own(torch.nn.Linear):
        def encode(self, x):
            return headwise.attention(x, x, x), Attend()(x)

    model, x = Own(1, 1), torch.ones(2, 3, 4)
    with headwise.capture(model, [(0, 0), (1, 1)]):
        outputs = [Attend()(x), *model.encode(x)]
    assert [y.any(2).any(1).tolist() for y in outputs] == [[True, True], [False, True], [True, False]]


def test_threads_that_share_a_block_keep_their_own_places():
    model, options, barrier = built("gpt2"), {"replace": {(1, 1): "mean"}, "positions": [-1]}, threading.Barrier(2)
    expected = [changed(model, ids, **options) for ids in (IDS, OTHER_IDS)]
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda *_: (barrier.wait(20), None)[1])

    async def together():
        with headwise.capture(model, **options) as seen:
            return seen, await asyncio.gather(*(asyncio.to_thread(run, model, ids) for ids in (IDS, OTHER_IDS)))

    seen, actual = asyncio.run(together())
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x, y)
    assert len(seen.layers) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_tasks_have_their_own_blocks_and_a_block_ends_for_its_tasks(kind):
    model = KINDS[kind]()

    async def plain():
        await asyncio.sleep(0)
        return run(model)

    async def captured(head):
        with headwise.capture(model, [head]):
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            return run(model)

    async def together():
        with headwise.capture(model, HEAD):
            run(model)
            late = asyncio.create_task(plain())
        return await asyncio.gather(captured((0, 0)), captured((0, 1)), plain(), late)

    expected = [changed(model, silence=[(0, 0)]), changed(model), run(model), run(model)]
    for x, y in zip(asyncio.run(together()), expected, strict=True):
        np.testing.assert_array_equal(x, y)


def test_blocks_may_end_in_any_order():
    model = KINDS["layer"]()
    plain, expected = run(model), changed(model)
    first, second = headwise.capture(model, [(0, 0)]), headwise.capture(model, HEAD)
    first.__enter__(), second.__enter__()
    run(model)
    first.__exit__(None, None, None)
    actual = run(model)
    second.__exit__(None, None, None)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(run(model), plain)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_metric_may_run_any_model_unchanged(method):
    model = built("bert")
    target = model(IDS.flip(1))[0].detach()

    def effects(reference):
        return headwise.patch(model, lambda x: (x[0] - reference()).square().mean(), IDS, method=method).grid("effect")

    expected = effects(lambda: target)
    assert np.abs(expected).max() > 1e-3
    for other in (model, copy.deepcopy(model)):
        np.testing.assert_allclose(effects(lambda other=other: other(IDS.flip(1))[0].detach()), expected, atol=1e-6)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("options", [{}, {"silence": [(1, 0)]}, {"replace": {(1, 1): "mean"}, "positions": [1]}])
@pytest.mark.parametrize("inside", ["forward", "backward", "both"])
def test_a_checkpoint_repeats_the_changes_of_its_first_run(inside, options, is_reentrant):
    ours, _ = twins(name="llama")
    inputs, found = batch(), []
    for checkpoints in (False, True):
        model = copy.deepcopy(ours).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        loss = model(**inputs)[0][..., 0].sum()
        with headwise.capture(model, **options):
            captured = model(**inputs)[0][..., 0].sum()
            if inside != "forward":
                (captured if inside == "both" else loss).backward()
        if inside == "forward":
            captured.backward()
        found.append(model)
    assert_same_gradients(*found)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_nested_checkpoints_of_a_shared_layer_keep_their_numbers(is_reentrant):
    x = torch.randn(2, 3, 4, requires_grad=True)

    def gradient(wrap):
        def layer(y):
            return wrap(lambda z: headwise.attention(z, z, z) + z, y)

        with headwise.capture(None, [(1, 0)]), headwise.capture(None, [(2, 1)]):
            loss = wrap(lambda y: layer(layer(y)), layer(x)).square().sum()
        x.grad = None
        loss.backward()
        return x.grad

    actual = gradient(lambda f, y: checkpoint(f, y, use_reentrant=is_reentrant))
    torch.testing.assert_close(actual, gradient(lambda f, y: f(y)))


def test_an_unknown_checkpoint_is_refused_after_the_block():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return headwise.attention(x, x, x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    with headwise.capture(None, HEAD):
        loss = Own.apply(torch.ones(2, 3, 4, requires_grad=True)).sum()
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"call backward\(\) inside"):
        loss.backward()


def own_hook(*_):
    pass


def test_a_copy_made_in_the_block_has_only_the_users_hooks():
    model = built("bert")
    handle = model.register_forward_hook(own_hook)
    with headwise.capture(model, HEAD):
        with headwise.capture(model):
            copies = [copy.deepcopy(model)]
        copies.append(pickle.loads(pickle.dumps(model)))
        run(model)
    for other in copies:
        assert [hook for x in other.modules() for hook in x._forward_hooks.values()] == [own_hook]
        assert not any(x._forward_pre_hooks or x._forward_hooks_always_called for x in other.modules())
        np.testing.assert_array_equal(run(pickle.loads(pickle.dumps(other))), run(model))
    handle.remove()
    assert not model._forward_hooks and not vars(model._forward_hooks)
