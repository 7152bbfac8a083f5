import numpy as np
import pytest
import torch
from support import qkv

import headwise


def kept(rate, seed, shape=(2, 4, 512, 512)):
    zeros = np.zeros((*shape[:-1], 1), np.float32)
    return headwise.attention_weights(zeros, zeros, dropout=rate, seed=seed) > 0


def deviations(first, second):
    """The correlation of two patterns, in standard deviations of what independence gives."""
    return abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) * first.size**0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_rows_and_columns_vary_binomially(rate):
    pattern = kept(rate, 1)
    variance = rate * (1 - rate)
    assert abs(pattern.mean() - (1 - rate)) < 4 * (variance / pattern.size) ** 0.5
    for axis in (-1, -2):
        assert pattern.sum(axis).var() / (512 * variance) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_entries_heads_rows_keys_and_seeds_are_independent(rate):
    pattern = kept(rate, 0)
    for axis in range(4):
        for shift in {1, pattern.shape[axis] // 4 or 1}:
            parts = np.moveaxis(pattern, axis, 0)
            assert deviations(parts[shift:], parts[:-shift]) < 4
    assert deviations(pattern[0], pattern[1].swapaxes(-1, -2)) < 4
    for seed in (1, 2**32, 2**63, -1):
        assert deviations(pattern, kept(rate, seed)) < 4


def test_no_two_rows_or_keys_are_alike():
    signs = kept(0.5, 3, (1, 1, 2048, 2048))[0, 0].astype(np.float32) * 2 - 1
    for products in (signs @ signs.T, signs.T @ signs):
        others = products[np.triu_indices(2048, 1)] / 2048**0.5
        assert abs(others).max() < 6
        assert others.std() == pytest.approx(1, abs=0.01)


def test_kept_weights_are_scaled_and_a_rate_of_one_gives_zeros():
    q, k, v = qkv(2, 30, 8)
    dropped = headwise.attention_weights(q, k, dropout=0.25, seed=5)
    torch.testing.assert_close(dropped, headwise.attention_weights(q, k) * (dropped > 0) / 0.75)
    torch.testing.assert_close(headwise.attention(q, k, v, dropout=0.25, seed=5), dropped @ v)
    assert not headwise.attention(q, k, v, dropout=1).any()


def test_the_default_seed_follows_pytorchs_generator_or_is_fresh():
    inputs = qkv(2, 30, 8)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(headwise.attention(*inputs, dropout=0.5))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    arrays = [x.numpy() for x in inputs]
    assert not np.array_equal(*(headwise.attention(*arrays, dropout=0.5) for _ in range(2)))
