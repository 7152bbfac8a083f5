"""The reference against PyTorch's MATH back end, and the Python API against the reference."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import error, qkv
from torch.nn.attention import SDPBackend, sdpa_kernel

import headwise
from headwise import _core
from headwise._engine import ndarrays
from headwise._engine.options import collect
from headwise.torch import _framework
from headwise.torch._routes.composite import chunks

pytestmark = pytest.mark.usefixtures("path")


def assert_same(actual, expected, path):
    """NumPy arrays always reach the kernels, whose bits only they can repeat."""
    torch.testing.assert_close(
        *(torch.as_tensor(x) for x in (actual, expected)), **({"atol": 0, "rtol": 0} if path == "kernels" else {})
    )


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**30)))
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    heads = kv_heads * group
    queries, keys = (draw(st.sampled_from([1, 2, 9, 17, 30])) for _ in range(2))
    q, k, v = qkv(
        batch, heads, queries, draw(st.sampled_from([1, 5, 16])), keys=keys, kv_heads=kv_heads, dtype=torch.float64
    )
    scores = [size if draw(st.booleans()) else 1 for size in (batch, heads, queries, keys)]
    side = st.none() | st.integers(0, 6)
    choices = {
        "mask": torch.rand(scores) < 0.7,
        "bias": torch.randn(scores[draw(st.integers(0, 3)) :], dtype=torch.float64),
        "causal": True,
        "window": (draw(side), draw(side)),
        "key_lengths": torch.randint(keys + 1, (batch,)),
        "segments": torch.randint(3, (batch, keys)).sort().values,
        "scale": draw(st.sampled_from([0.0, -1.0, 0.3])),
        "softcap": 1.5,
        "alibi": torch.rand(heads, dtype=torch.float64),
        "sinks": torch.randn(heads, dtype=torch.float64),
    }
    options = {name: value for name, value in choices.items() if draw(st.integers(0, 2)) == 2}
    options["offset"] = torch.randint(-2, keys, (batch,)) if draw(st.booleans()) else draw(st.integers(-2, keys))
    return q, k, v, options


def additive_mask(q, k, options):
    """Every option as one float mask, spelled out from docs/contract.md."""
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    result = torch.zeros(batch, heads, queries, keys, dtype=torch.float64) + options.get("bias", 0)
    if "softcap" in options:
        scores = q @ k.repeat_interleave(heads // k.shape[1], 1).mT * options.get("scale", q.shape[-1] ** -0.5)
        result = result + options["softcap"] * torch.tanh(scores / options["softcap"]) - scores
    visible = torch.ones(batch, heads, queries, keys, dtype=torch.bool) & options.get("mask", True)
    distance = torch.zeros(batch, 1, queries, keys)
    left, right = options.get("window", (None, None))
    for entry, query, key in np.ndindex(batch, queries, keys):
        position = query + int(torch.as_tensor(options["offset"]).expand(batch)[entry])
        distance[entry, 0, query, key] = abs(position - key)
        ids = options["segments"][entry] if "segments" in options else None
        if (
            (options.get("causal") and key > position)
            or (left is not None and key < position - left)
            or (right is not None and key > position + right)
            or ("key_lengths" in options and key >= options["key_lengths"][entry])
            or (ids is not None and not (0 <= position < keys and ids[position] == ids[key]))
        ):
            visible[entry, :, query, key] = False
    if "alibi" in options:
        result = result - options["alibi"][:, None, None] * distance
    return result.masked_fill(~visible, -math.inf)


def math_attention(q, k, v, options):
    mask = additive_mask(q, k, options)
    if "sinks" in options:  # A zero key and value, with the sink as its score.
        mask = torch.cat([mask, options["sinks"][:, None, None].expand(*mask.shape[:3], 1)], -1)
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=options.get("scale"), enable_gqa=True
        )


@given(problems())
def test_every_path_matches_pytorch_math(path, problem):
    q, k, v, options = problem
    leaves = [x.requires_grad_() for x in (q, k, v, options.get("bias"), options.get("sinks")) if x is not None]
    expected = math_attention(q, k, v, options)
    plain = {name: value.detach().numpy() if torch.is_tensor(value) else value for name, value in options.items()}
    arrays = [x.detach().numpy() for x in (q, k, v)]
    reference, reference_lse = np.empty(expected.shape), np.empty(expected.shape[:-1])
    _core.Call(*arrays, collect(ndarrays, arrays[0], plain), reference=True).forward(reference, reference_lse, None)
    fallback, fallback_lse = chunks.attend(q, k, v, collect(_framework, q, options), True)
    output, lse = headwise.attention(q, k, v, **options, return_lse=True)
    without_lse = headwise.attention(q, k, v, **options)
    from_weights = headwise.attention_weights(q, k, **options) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    for result in (torch.from_numpy(reference), fallback, output, without_lse, from_weights):
        torch.testing.assert_close(result, expected, atol=1e-12, rtol=0)
    for result in (lse, fallback_lse):
        torch.testing.assert_close(result, torch.from_numpy(reference_lse), atol=1e-12, rtol=0)
    assert_same(headwise.attention(*arrays, **plain), output.detach(), path)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, leaves, upstream)
    for result in (output, without_lse, from_weights):
        torch.testing.assert_close(torch.autograd.grad(result, leaves, upstream), gradients, atol=1e-11, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "forward", "backward"),
    [(torch.float32, 5e-6, 2e-5), (torch.float16, 1e-3, 3e-3), (torch.bfloat16, 8e-3, 2e-2)],
)
@pytest.mark.parametrize(("queries", "keys"), [(1, 20000), (1500, 1500)])
def test_accuracy_on_long_inputs(dtype, forward, backward, queries, keys):
    inputs = qkv(1, 4, queries, 64, keys=keys, kv_heads=2, dtype=dtype, grad=True)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    output = headwise.attention(*inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*exact, enable_gqa=True)
    upstream = torch.randn_like(output)
    assert output.dtype == dtype
    assert error(output, expected) < forward
    for ours, theirs in zip(
        torch.autograd.grad(output, inputs, upstream),
        torch.autograd.grad(expected, exact, upstream.double()),
        strict=True,
    ):
        assert error(ours, theirs) < backward


def test_numpy_arrays_of_every_layout_give_the_same_result():
    q, k, v = (x.numpy() for x in qkv(2, 3, 20, 8))
    expected = headwise.attention(q, k, v)
    unaligned = np.zeros(q.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(q.shape)
    unaligned[...] = q
    record = np.zeros(q.shape, [("flag", "u1"), ("value", "f4")])
    record["value"] = q
    frozen = np.frombuffer(q.tobytes(), np.float32).reshape(q.shape)
    for same in (
        np.asfortranarray(q),
        q[..., ::-1].copy()[..., ::-1],
        q.astype(">f4"),
        unaligned,
        record["value"],
        frozen,
    ):
        assert np.array_equal(headwise.attention(same, k, v), expected)


def test_numpy_bfloat16_matches_pytorch_bfloat16(monkeypatch):
    monkeypatch.delenv("HEADWISE_FORCE_FALLBACK")
    tensors = qkv(3, 20, 8, dtype=torch.bfloat16)
    output = headwise.attention(*(x.float().numpy().astype(ml_dtypes.bfloat16) for x in tensors))
    assert output.dtype == ml_dtypes.bfloat16
    assert np.array_equal(output.astype(np.float32), headwise.attention(*tensors).float().numpy())


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy])
def test_options_may_be_lists_or_arrays_of_either_kind(convert, path):
    q, k, v = qkv(2, 2, 5, 4)
    lists = {"key_lengths": [5, 3], "alibi": [1, 0], "offset": [0, 1], "mask": [True, False, True, True, True]}
    expected = headwise.attention(q, k, v, **lists)
    typed = {
        "key_lengths": np.array([5, 3], np.uint16),
        "alibi": torch.tensor([1.0, 0]),
        "offset": torch.tensor([0, 1], dtype=torch.int8),
    }
    assert_same(headwise.attention(*map(convert, (q, k, v)), **(lists | typed)), expected, path)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty_dimensions_give_empty_results(shape):
    inputs = qkv(*shape, grad=True)
    output = headwise.attention(*inputs, causal=True)
    assert output.shape == shape
    assert [x.shape for x in torch.autograd.grad(output.sum(), inputs)] == [shape] * 3


def test_no_keys_give_zeros():
    output, lse = headwise.attention(np.ones((2, 3, 4)), np.ones((2, 0, 4)), np.ones((2, 0, 5)), return_lse=True)
    assert np.array_equal(output, np.zeros((2, 3, 5)))
    assert np.array_equal(lse, np.full((2, 3), -np.inf))


@pytest.mark.parametrize("rows", [[3, 0, 3], [-1], slice(1, None, 4), range(2), [], np.array([2], np.uint8)])
@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy])
def test_rows_select_as_an_index_does(rows, convert, path):
    q, k, _ = map(convert, qkv(2, 4, 11, 8, kv_heads=2))
    options = {"causal": True, "dropout": 0.3, "seed": 1}
    expected = np.asarray(headwise.attention_weights(q, k, **options))[:, :, rows]
    assert_same(headwise.attention_weights(q, k, rows=rows, **options), expected, path)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("options", [{"offset": 100_000}, {"offset": -(2**40)}, {"offset": 3000, "key_lengths": 20}])
def test_alibi_far_from_the_keys_keeps_its_digits(queries, options):
    inputs = qkv(2, queries, 16, keys=50, grad=True)
    slopes, keys = torch.tensor([0.3, 0.01]), options.get("key_lengths", 50)
    q, k, v = exact = [x.detach().double().requires_grad_() for x in inputs]
    distance = (torch.arange(queries)[:, None] + options["offset"] - torch.arange(keys)).abs()
    nearest, slope = distance.amin(-1, keepdim=True), slopes.double()[:, None, None]
    scores = q @ k[:, :keys].mT / 4 - slope * (distance - nearest)
    expected = scores.softmax(-1) @ v[:, :keys]
    output, lse = headwise.attention(*inputs, alibi=slopes, return_lse=True, **options)
    assert error(output, expected) < 5e-6
    assert error(lse, (scores.logsumexp(-1, keepdim=True) - slope * nearest)[..., 0]) < 5e-6
    assert (
        error(headwise.attention_weights(*inputs[:2], alibi=slopes, **options)[..., :keys], scores.softmax(-1)) < 5e-6
    )
    upstream = torch.randn_like(output)
    for pair in zip(
        torch.autograd.grad(output, inputs, upstream),
        torch.autograd.grad(expected, exact, upstream.double()),
        strict=True,
    ):
        assert error(*pair) < 2e-5


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}])
def test_nothing_past_key_lengths_is_read(options):
    q, k, v = qkv(2, 2, 20, 8)
    k[1, :, 7:] = v[1, :, 7:] = math.nan
    output = headwise.attention(*(x.requires_grad_() for x in (q, k, v)), key_lengths=[20, 7], **options)
    torch.testing.assert_close(output[1], headwise.attention(q[1], k[1, :, :7], v[1, :, :7], **options))
    dq, dk, dv = torch.autograd.grad(output.sum(), (q, k, v))
    assert dq.isfinite().all()
    assert not dk[1, :, 7:].any()
    assert not dv[1, :, 7:].any()


def test_a_hidden_key_that_is_not_finite_reaches_nothing():
    q, k, v = qkv(2, 20, 8)
    k[:, 3] = math.nan
    output = headwise.attention(*(x.requires_grad_() for x in (q, k, v)), mask=torch.arange(20) != 3, softcap=5.0)
    assert all(x.isfinite().all() for x in (output, *torch.autograd.grad(output.sum(), (q, k, v))))


@pytest.mark.parametrize("bias", [torch.tensor(-1e308, dtype=torch.float64), torch.tensor(torch.finfo().min)])
def test_a_finite_bias_never_hides(bias):
    q, k, v = qkv(2, 20, 8, grad=True)
    output = headwise.attention(q, k, v, bias=bias.expand(20, 20))
    torch.testing.assert_close(output, v.mean(1, keepdim=True).expand_as(v))
    torch.testing.assert_close(torch.autograd.grad(output.sum(), v)[0], torch.ones_like(v))


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}])
def test_autocast_narrows_the_inputs_and_not_the_sums(options):
    inputs = qkv(2, 20, 8)
    with torch.autocast("cpu", torch.bfloat16):
        output = headwise.attention(*inputs, **options)
    assert torch.equal(output, headwise.attention(*(x.bfloat16() for x in inputs), **options))


@pytest.mark.parametrize("shape", [(20, 8), (3, 20, 8), (2, 3, 4, 20, 8)])
@pytest.mark.parametrize("seed", [5, -1])
def test_dropout_has_the_pattern_of_the_kernels(shape, seed):
    q, k, v = (torch.randn(shape) for _ in range(3))
    options = {"dropout": 0.4, "seed": seed, "window": (5, 2)}
    torch.testing.assert_close(
        headwise.attention(q, k, v, **options),
        torch.from_numpy(headwise.attention(q.numpy(), k.numpy(), v.numpy(), **options)),
    )


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}])
@pytest.mark.parametrize(
    "shapes", [((1, 9), (2, 4, 11), (4, 11)), ((2, 1, 4, 9), (3, 2, 11), (1, 11)), ((9,), (11,), (11,))]
)
def test_broadcast_inputs_and_their_gradients(shapes, options):
    inputs = [torch.randn(*shape, 3, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = options | {"mask": torch.rand(1, 1, 1, 1, 1, 1, 11) < 0.8, "causal": True, "offset": 2}
    expected = headwise.attention(*(x.detach().numpy() for x in inputs), **options)
    torch.testing.assert_close(headwise.attention(*inputs, **options), torch.from_numpy(expected))
    assert torch.autograd.gradcheck(lambda *x: headwise.attention(*x, **options), inputs, fast_mode=True)
