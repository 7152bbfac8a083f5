"""The engine's own tests cover every source with every option. These cover the ways to it."""

import itertools

import numpy as np
import pytest
import torch

import headwise
from headwise import attention, quantize, varlen_attention

QUERY_STARTS, KEY_STARTS = [0, 30, 30, 31, 35, 37], [0, 30, 33, 80, 82, 82]


def tokens(dtype=torch.float32, grad=False):
    shapes = ((QUERY_STARTS[-1], 4, 32), (KEY_STARTS[-1], 2, 32), (KEY_STARTS[-1], 2, 64))
    return [torch.randn(shape, dtype=dtype, requires_grad=grad) for shape in shapes]


def one_by_one(q, k, v, seed=0, **options):
    results = []
    for index, (rows, keys) in enumerate(zip(*map(itertools.pairwise, (QUERY_STARTS, KEY_STARTS)), strict=True)):
        own = [x.transpose(0, 1) for x in (q[slice(*rows)], k[slice(*keys)], v[slice(*keys)])]
        offset = own[1].shape[1] - own[0].shape[1]
        results.append(attention(*own, offset=offset, seed=seed + (index << 32), return_lse=True, **options))
    return tuple(torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results, strict=True))


def test_results_and_gradients_of_both_orders_are_those_of_each_sequence(path):
    inputs = [*tokens(torch.float64, grad=True), torch.randn(4, dtype=torch.float64, requires_grad=True)]
    options = {"causal": True, "window": (20, None), "alibi": torch.rand(4), "softcap": 3, "dropout": 0.2, "seed": 7}

    def derivatives(results):
        first = torch.autograd.grad(sum(x.square().sum() for x in results), inputs, create_graph=True)
        return results, first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    ragged = varlen_attention(*inputs[:3], QUERY_STARTS, KEY_STARTS, sinks=inputs[3], return_lse=True, **options)
    torch.testing.assert_close(derivatives(ragged), derivatives(one_by_one(*inputs[:3], sinks=inputs[3], **options)))


def test_numpy_gets_the_same_bits_and_key_starts_default_to_query_starts():
    q, k, v = tokens()
    output = varlen_attention(q.numpy(), k.numpy(), v.numpy(), np.uint8(QUERY_STARTS), KEY_STARTS, causal=True)
    np.testing.assert_array_equal(output, one_by_one(q, k, v, causal=True)[0])
    assert torch.equal(varlen_attention(k, k, v, KEY_STARTS), varlen_attention(k, k, v, KEY_STARTS, KEY_STARTS))


@pytest.mark.parametrize("kind", [None, "q8_0"])
def test_sequences_share_pages_and_read_nothing_past_their_length(kind, path):
    q, k, v = torch.randn(4, 4, 32), torch.randn(5, 3, 2, 32), torch.randn(5, 3, 2, 32)
    k[0] = v[0] = k[1, 1:] = v[1, 1:] = torch.nan
    table, lengths, slots = (
        [[4, 2, 1], [4, 3, -1], [99, 99, 99]],
        [7, 5, 0],
        [12, 13, 14, 6, 7, 8, 3, 12, 13, 14, 9, 10],
    )

    def kept(*arrays):
        return [x if kind is None else quantize(x, kind) for x in arrays]

    paged = varlen_attention(q, *kept(k, v), [0, 1, 3, 4], block_table=table, key_lengths=lengths, causal=True)
    rows = kept(k.flatten(0, 1)[slots], v.flatten(0, 1)[slots])
    assert torch.equal(paged, varlen_attention(q, *rows, [0, 1, 3, 4], [0, 7, 12, 12], causal=True))
    assert paged.isfinite().all() and not paged[3].any()


def test_rows_that_are_computed_twice_have_the_bits_of_a_lone_call():
    q, k, v = torch.randn(43, 2, 32), torch.randn(1800, 1, 32), torch.randn(1800, 1, 32)
    q[::2] /= 1000
    v[300:600], v[1500:] = -v[:300], -v[1200:1500]
    starts = [0, 3, 11, 43]

    def attend(first, end):
        keys, rows = slice(600 * first, 600 * end), torch.tensor(starts[first : end + 1])
        blocks = quantize(k[keys], "q8_0"), quantize(v[keys], "q8_0")
        return varlen_attention(q[rows[0] : rows[-1]], *blocks, rows - rows[0], torch.arange(len(rows)) * 600)

    ragged = attend(0, 3)
    assert torch.equal(ragged, torch.cat([attend(index, index + 1) for index in range(3)]))
    numbers = [quantize(x, "q8_0").dequantize().double() for x in (k, v)]
    exact = varlen_attention(q.double(), *numbers, starts, [0, 600, 1200, 1800])
    assert ((ragged - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 1e-3


def test_more_sequences_than_are_planned_at_once():
    q, k, v = (torch.randn(1300, 3, 2, 8, requires_grad=True) for _ in "qkv")
    ragged = varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), torch.arange(1301) * 3).view(q.shape)
    dense = attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    assert torch.equal(ragged, dense)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (ragged, dense)))


@pytest.mark.parametrize("shape", [(1,), (2,), (1, 1, 1, 1, 1, 1, 1, 2)])
def test_sinks_that_serve_no_sequence_have_a_gradient_of_zero(shape):
    q, sinks = torch.empty(0, 2, 8), torch.randn(shape, requires_grad=True)
    (gradient,) = torch.autograd.grad(varlen_attention(q, q, q, [0], sinks=sinks).sum(), sinks)
    assert torch.equal(gradient, torch.zeros(shape))


def test_under_pytorchs_tools():
    inputs, starts = tokens(grad=True), (torch.tensor(QUERY_STARTS), torch.tensor(KEY_STARTS))

    class Ragged(torch.nn.Module):
        def forward(self, *arguments):
            return varlen_attention(*arguments, causal=True)

    def with_gradients(function):
        output = function(*inputs, *starts)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    expected = with_gradients(Ragged())
    compiled = torch.compile(Ragged(), backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(with_gradients(compiled), expected)
    torch.testing.assert_close(with_gradients(torch.export.export(Ragged(), (*inputs, *starts)).module()), expected)
    mapped = torch.vmap(lambda q: Ragged()(q, *inputs[1:], *starts))(inputs[0].expand(2, -1, -1, -1))
    torch.testing.assert_close(mapped[1], expected[0])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"query_starts": [0, 2, 6]}, ValueError, "query_starts ends with 6; expected 5"),
        ({"query_starts": [0.0, 5.0]}, TypeError, "query_starts has type float64"),
        ({"query_starts": None}, TypeError, "query_starts is None"),
        ({"key_lengths": [1, 9]}, ValueError, "key_lengths holds 9"),
        ({"block_table": [[0], [2]]}, ValueError, r"block_table holds 2 at \[1, 0\]"),
        ({"key_starts": [0, 1, 2]}, ValueError, "both key_starts and block_table"),
        ({"mask": [True]}, ValueError, "mask is not an option of varlen_attention"),
    ],
)
def test_errors_name_the_argument(arguments, kind, message, path):
    good = {"query_starts": [0, 2, 5], "block_table": [[0], [1]], "key_lengths": [4, 4]}
    with pytest.raises(kind, match=message):
        varlen_attention(torch.ones(5, 2, 8), torch.ones(2, 4, 2, 8), torch.ones(2, 4, 2, 8), **good | arguments)


def test_pages_have_no_gradients_and_ragged_calls_no_maps(path):
    q, pages = torch.ones(1, 2, 8, requires_grad=True), torch.ones(1, 4, 2, 8)
    with pytest.raises(ValueError, match="a call on pages has no gradients"):
        varlen_attention(q, pages, pages, [0, 1], block_table=[[0]], key_lengths=[4]).sum().backward()
    with pytest.raises(ValueError, match="capture cannot record"), headwise.capture(None):
        varlen_attention(q, q, q, [0, 1])
