"""Turning the switch on and off, from any thread or task and at any time."""

import asyncio
import contextvars
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import qkv
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import headwise
from headwise.torch import disable, enable, enabled


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    disable()


def is_on():
    before = headwise.call_counts()["forward"]
    sdpa(*qkv(2, 2, 8, 4))
    return headwise.call_counts()["forward"] > before


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_request_inside_a_block_ends_with_it():
    with pytest.raises(KeyError), enabled():
        with enabled():
            enable()
        assert is_on()
        with warnings.catch_warnings(action="error"):
            disable(), disable()
            assert not is_on()
            enable()
        raise KeyError
    assert not is_on()
    enable()
    with enabled():
        disable()
        assert not is_on()
    assert is_on()


def test_another_threads_request_outlasts_a_block():
    with enabled():
        in_a_thread(enable)
    assert is_on()


def test_overlapping_blocks_of_tasks_and_generators():
    async def task(steps):
        with enabled():
            for _ in range(steps):
                await asyncio.sleep(0)
            return is_on()

    async def all_tasks():
        return await asyncio.gather(task(2), task(5), task(1))

    assert asyncio.run(all_tasks()) == [True] * 3
    assert not is_on()

    def stream():
        with enabled():
            yield

    started = stream()
    contextvars.copy_context().run(next, started)
    assert is_on()
    in_a_thread(started.close)
    assert not is_on()


def test_threads_that_run_pytorchs_layers_meanwhile_get_right_results():
    layer, x = nn.MultiheadAttention(32, 2, batch_first=True).eval().requires_grad_(False), torch.randn(2, 50, 32)
    expected, done = layer(x, x, x)[0], threading.Event()

    def run():
        try:
            for _ in range(300):
                assert (layer(x, x, x, need_weights=False)[0] - expected).abs().max() < 1e-5
        finally:
            done.set()

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run) for _ in range(2)]
        while not done.wait(1e-4):
            with enabled():
                layer(x, x, x, need_weights=False)
        assert [one.result() for one in runs] == [None, None]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("states", [(True, True), (False, False), (True, False), (False, True)])
def test_a_checkpoint_is_repeated_as_it_first_ran(reentrant, states):
    x, weight = torch.randn(2, 2, 8, 4, requires_grad=True), torch.randn(4, 4)

    def block(x):
        return sdpa(*[x @ weight] * 3, dropout_p=0.5) @ weight

    def gradient(run, backward_is_on):
        torch.manual_seed(1)
        x.grad, y = None, x
        for state in states:
            enable() if state else disable()
            y = run(y)
        enable() if backward_is_on else disable()
        y.sum().backward()
        return x.grad

    expected = gradient(block, True)
    for backward_is_on in (False, True):
        actual = gradient(lambda y: checkpoint(block, y, use_reentrant=reentrant), backward_is_on)
        torch.testing.assert_close(actual, expected)


def test_each_threads_compiler_caches_the_two_states_apart():
    def tag():
        torch.compiler.reset()
        torch.compile(lambda *x: sdpa(*x, dropout_p=0.5), backend="eager")(*qkv(2, 2, 8, 4))
        return torch.compiler.config.cache_key_tag

    with enabled():
        on = in_a_thread(tag)
    assert on not in ("", in_a_thread(tag))
