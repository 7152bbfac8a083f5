"""What a program may rely on under PyTorch's attention: strides, changes in place, and 16-bit gradients."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import headwise
import headwise.torch
from headwise._engine.hosts import too_old_reason
from headwise.torch import enabled


def switched(*args, **keywords):
    with enabled():
        return sdpa(*args, **keywords)


@st.composite
def laid_out(draw, shape):
    """With its axes in any order, and perhaps with gaps or broadcast."""
    order = draw(st.permutations(range(len(shape))))
    if draw(st.integers(0, 3)):
        order = [*(axis for axis in order if axis != len(shape) - 1), len(shape) - 1]
    x = torch.empty_permuted([*shape[:-1], shape[-1] + draw(st.sampled_from([0, 3]))], order).normal_()
    return (x if draw(st.integers(0, 5)) else x[:1].expand(x.shape))[..., : shape[-1]]


@given(st.data(), st.sampled_from([(), (3,), (2, 3), (2, 3), (2, 1), (1, 3), (2, 2, 3)]), st.booleans())
def test_outputs_have_pytorchs_strides(data, leading, trains):
    q = data.draw(laid_out((*leading, data.draw(st.sampled_from([1, 5])), 4))).requires_grad_(trains)
    k, v = torch.randn(*leading, 6, 4), torch.randn(*leading, 6, data.draw(st.sampled_from([4, 4, 2])))
    mask = data.draw(st.sampled_from([None, torch.ones(1, 6).bool(), torch.zeros(1, 6, requires_grad=True)]))
    dropout = data.draw(st.sampled_from([0, 0, 0.5]))
    before = headwise.call_counts()["forward"]
    actual, expected = (function(q, k, v, mask, dropout) for function in (switched, sdpa))
    assert headwise.call_counts()["forward"] == before + 1
    assert actual.stride() == expected.stride()


def test_gradients_are_contiguous_where_those_of_the_math_path_are():
    q, k, v = (torch.randn(10, 4, 8).transpose(0, 1).requires_grad_() for _ in range(3))
    ours, stock = (torch.autograd.grad(function(q, k, v).sum(), (q, v)) for function in (switched, sdpa))
    assert [x.stride() for x in ours] == [x.stride() for x in stock]


CALLS = {
    "fused": {},
    "a boolean mask": {"mask": lambda: torch.ones(5, 5).bool().tril().expand(2, 3, 5, 5)},
    "a bias": {"mask": lambda: torch.randn(5, 5)},
    "a learned bias": {"mask": lambda: torch.randn(5, 5, requires_grad=True) * 1},
    "a mask for each head": {"mask": lambda: torch.randn(3, 5, 5)},
    "dropout": {"mask": lambda: torch.randn(5, 5), "dropout": 0.3},
    "three axes": {"leading": (3,)},
}


def gradient_after(function, call, changed, from_inference=False):
    """That of what q, k and v are made of, after one tensor was changed in place or came from inference mode."""
    torch.manual_seed(0)
    x = torch.randn(3, *call.get("leading", (2, 3)), 5, 4, requires_grad=True)
    tensors = dict(zip("qkv", (part * 1 for part in x), strict=True), mask=call.get("mask", lambda: None)())
    if from_inference:
        with torch.inference_mode():
            tensors[changed] = tensors[changed].clone()
    tensors["output"] = function(*tensors.values(), call.get("dropout", 0))
    loss = (tensors["output"] * torch.arange(4)).sum()
    if changed and not from_inference:
        with torch.no_grad():
            tensors[changed].zero_()
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("function", [switched, headwise.torch.scaled_dot_product_attention])
def test_what_pytorch_lets_change_in_place_may_change(function):
    allowed = 0
    for call, changed, from_inference in itertools.product(
        CALLS.values(), ["q", "k", "v", "mask", "output"], [False, True]
    ):
        if (changed == "mask" and "mask" not in call) or (changed == "output" and from_inference):
            continue
        try:
            gradient_after(sdpa, call, changed, from_inference)
        except RuntimeError:
            continue
        allowed += 1
        expected = gradient_after(function, call, None)
        if from_inference and changed != "mask":
            expected["qkv".index(changed)] = 0
        torch.testing.assert_close(gradient_after(function, call, changed, from_inference), expected)
    assert allowed >= 20


@pytest.mark.parametrize("keywords", [{}, {"need_weights": False, "key_padding_mask": torch.zeros(2, 5)}])
def test_a_converted_layers_float_mask_may_change_too(keywords):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8, requires_grad=True)

    def gradient():
        mask = torch.arange(25.0).view(5, 5).sin()
        output = layer(x, x, x, attn_mask=mask, **keywords)[0]
        mask.zero_()
        return torch.autograd.grad(output.square().sum(), x)

    expected = gradient()
    headwise.torch.convert(layer)
    torch.testing.assert_close(gradient(), expected)


def hard_inputs(kind, shape):
    q, k, v, upstream = torch.randn(4, *shape)
    if kind == "large scores":
        q, k = 9 * q, 9 * k
    elif kind == "values with an offset":
        v += 30
    elif kind == "a sink":
        k[..., 0, :], k[..., 0, 0], q[..., 0] = 0, 20, 3
    return q, k, v, upstream


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["normal", "large scores", "values with an offset", "a sink"])
@pytest.mark.parametrize(
    ("shape", "learns_bias"),
    [((16, 128, 32), False), ((1, 2, 8, 32), False), ((4, 4, 128, 32), False), ((4, 4, 128, 32), True)],
    ids=["math path", "few rows", "fused", "learned bias"],
)
def test_16_bit_gradients_have_at_most_twice_pytorchs_error(dtype, kind, shape, learns_bias):
    *inputs, upstream = (x.to(dtype) for x in hard_inputs(kind, shape))
    inputs += [torch.randn(shape[-2], shape[-2], dtype=dtype)] * learns_bias

    def gradients(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, upstream.to(dtype))

    def native(q, k, v, bias=None):
        return headwise.attention(q, k, v, bias=bias)

    exact, stock = gradients(sdpa, torch.float64), gradients(sdpa, dtype)
    for function in (switched, native):
        for ours, theirs, right in zip(gradients(function, dtype), stock, exact, strict=True):
            assert ours.dtype == dtype
            assert (ours - right).norm() <= 2 * (theirs - right).norm()


@pytest.mark.parametrize("route", ["eager", "compiled", "transformed"])
def test_16_bit_gradients_under_dropout_are_exact_to_rounding(route):
    *inputs, upstream = (x.bfloat16() for x in hard_inputs("a sink", (1, 2, 80, 32)))

    def attend(q, k, v):
        return headwise.attention(q, k, v, dropout=0.1, seed=7)

    exact = torch.func.vjp(attend, *(x.double() for x in inputs))[1](upstream.double())
    if route == "transformed":
        actual = torch.func.vjp(attend, *inputs)[1](upstream)
    else:
        function = torch.compile(attend, backend="aot_eager", fullgraph=True) if route == "compiled" else attend
        actual = torch.autograd.grad(function(*(x.requires_grad_() for x in inputs)), inputs, upstream)
    for ours, right in zip(actual, exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - right).norm() <= 2 * (right.bfloat16() - right).norm()


@pytest.mark.usefixtures("fresh_warnings")
def test_a_pytorch_that_is_too_old_keeps_every_call(monkeypatch, calls):
    monkeypatch.setattr("headwise.torch._compat.UNSUPPORTED", too_old_reason("torch", "2.9.1+cpu"))
    q = torch.randn(2, 3, 5, 4)
    with pytest.warns(headwise.FallbackWarning, match=r"needs torch 2\.10 or later, and this is 2\.9\.1"):
        for function in (switched, headwise.attention, headwise.torch.scaled_dot_product_attention):
            torch.testing.assert_close(function(q, q, q), sdpa(q, q, q))
    assert calls() == (0, 0, 0)
