import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_script
from torch.testing import assert_close

from headwise import flash_attn
from headwise.flash_attn import bert_padding

OPTIONS = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window_size": st.tuples(st.integers(-1, 3), st.integers(-1, 3)),
        "softmax_scale": st.sampled_from([None, 0.7]),
        "softcap": st.sampled_from([0.0, 1.5]),
        "alibi_slopes": st.sampled_from([None, torch.linspace(0.1, 1, 4), torch.linspace(0.1, 1, 12).view(3, 4)]),
    }
)
LENGTHS = st.lists(st.integers(0, 7), min_size=3, max_size=3)


def one(q, k, v, row, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0.0, alibi_slopes=None):
    """A sequence of `[length, heads, size]`, by the package's documented rules."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - len(k) + len(q)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.expand(3, 4)[row, :, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return torch.einsum("hqk,khd->qhd", scores.where(visible, -1e30).softmax(-1) * visible, v)


def starts(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (actual, expected)), atol=1e-4, rtol=1e-4)


@settings(max_examples=40)
@given(OPTIONS, st.integers(1, 7), st.integers(1, 7))
def test_batches(options, queries, keys):
    q, kv, qkv = (torch.randn(3, *x, 8, requires_grad=True) for x in ((queries, 4), (keys, 2, 2), (keys, 3, 4)))
    expected = torch.stack([one(q[row], *kv[row].unbind(1), row, **options) for row in range(3)])
    assert_close(flash_attn.flash_attn_func(q, *kv.unbind(2), **options), expected)
    assert_same_with_gradients(flash_attn.flash_attn_kvpacked_func(q, kv, **options), expected, (q, kv))
    expected = torch.stack([one(*qkv[row].unbind(1), row, **options) for row in range(3)])
    assert_same_with_gradients(flash_attn.flash_attn_qkvpacked_func(qkv, **options), expected, qkv)


@settings(max_examples=40)
@given(OPTIONS, LENGTHS, LENGTHS)
def test_ragged_batches(options, queries, keys):
    shapes = ((sum(queries), 4), (sum(keys), 2, 2), (sum(keys), 3, 4))
    q, kv, qkv = (torch.randn(*x, 8, requires_grad=True) for x in shapes)
    pairs = enumerate(zip(q.split(queries), kv.split(keys), strict=True))
    expected = torch.cat([one(x, *y.unbind(1), row, **options) for row, (x, y) in pairs])
    bounds = (starts(queries), starts(keys), 7, 7)
    assert_close(flash_attn.flash_attn_varlen_func(q, *kv.unbind(1), *bounds, **options), expected)
    assert_same_with_gradients(flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *bounds, **options), expected, (q, kv))
    expected = torch.cat([one(*x.unbind(1), row, **options) for row, x in enumerate(qkv.split(keys))])
    assert_close(flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts(keys), 7, **options), expected)


@pytest.mark.usefixtures("path")
@settings(max_examples=15)
@given(OPTIONS, LENGTHS, st.integers(0, 2), st.integers(0, 3))
def test_tokens_outside_the_sequences_get_zeros_and_are_never_read(options, lengths, before, after):
    def padded(x, value):
        return torch.nn.functional.pad(x, [0] * (2 * x.dim() - 2) + [before, after], value=value)

    real = torch.randn(sum(lengths), 3, 4, 8, requires_grad=True)
    expected = flash_attn.flash_attn_varlen_qkvpacked_func(real, starts(lengths), 7, **options)
    qkv = padded(real, math.nan)
    actual = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts(lengths) + before, 7, **options)
    assert_close(actual, padded(expected, 0))
    assert_close(torch.autograd.grad(actual.sum(), qkv)[0], padded(torch.autograd.grad(expected.sum(), real)[0], 0))
    with pytest.raises(ValueError, match="query_starts ends with"):
        flash_attn.flash_attn_varlen_qkvpacked_func(real, starts([*lengths, 1]), 7)


def rotated(x, angles, is_interleaved):
    """The first four channels, as complex numbers."""
    order = [0, 1, 2, 3] if is_interleaved else [0, 2, 1, 3]
    turned = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2))) * (1j * angles[:, None]).exp()
    return torch.cat([torch.view_as_real(turned).flatten(-2)[..., order], x[..., 4:]], -1)


@settings(max_examples=60)
@given(
    OPTIONS,
    LENGTHS,
    st.integers(1, 3),
    st.sampled_from(["rows", "chosen rows", "pages", "left padding"]),
    st.sampled_from([None, False, True]),
)
def test_with_kvcache(options, lengths, new, layout, is_interleaved):
    q, k, v = (torch.randn(3, new, heads, 8) for heads in (4, 2, 2))
    caches, angles = torch.randn(2, *((9, 4) if layout == "pages" else (4, 12)), 2, 8), torch.randn(12, 2)
    table = torch.randperm(9).view(3, 3) if layout == "pages" else torch.arange(3)[:, None]
    table = torch.tensor([[3], [0], [2]]) if layout == "chosen rows" else table
    first = [length // 2 if layout == "left padding" else 0 for length in lengths]
    extra = {
        "rows": {},
        "chosen rows": {"cache_batch_idx": table[:, 0].int()},
        "pages": {"block_table": table.int()},
        "left padding": {"cache_leftpad": torch.tensor(first).int()},
    }[layout]
    if is_interleaved is not None:
        extra |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": is_interleaved}
    expected, held = [], caches[:, table].flatten(2, 3)
    for row, length in enumerate(lengths):
        query, key, places = q[row], k[row], slice(length, length + new)
        if is_interleaved is not None:
            is_ordered = options["causal"] or options["window_size"] != (-1, -1)
            query = rotated(query, angles[places] if is_ordered else angles[[length]], is_interleaved)
            key = rotated(key, angles[places], is_interleaved)
        held[:, row, places] = torch.stack([key, v[row]])
        expected.append(one(query, *held[:, row, first[row] : places.stop], row, **options))
    actual = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=torch.tensor(lengths).int(), **options, **extra
    )
    assert_close(actual, torch.stack(expected))
    assert_close(caches[:, table].flatten(2, 3), held)


def test_a_cache_that_is_only_read_or_is_full():
    q, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 6, 2, 8)
    assert_close(flash_attn.flash_attn_with_kvcache(q, k, v), flash_attn.flash_attn_func(q, k, v))
    output, lse = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=4, return_softmax_lse=True)
    assert_close((output, lse), flash_attn.flash_attn_func(q, k[:, :4], v[:, :4], return_attn_probs=True)[:2])
    before = k.clone()
    with pytest.raises(ValueError, match="reach position 6"):
        flash_attn.flash_attn_with_kvcache(q, k, v, v[:, :1], v[:, :1], cache_seqlens=torch.tensor([0, 6]))
    assert torch.equal(k, before)


def test_the_returned_weights_show_what_was_dropped():
    q, k, v = torch.randn(3, 2, 16, 4, 8)
    output, lse, signed = flash_attn.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(8)
    assert_close((lse, signed.abs()), (scores.logsumexp(-1), scores.softmax(-1)))
    assert_close(output, torch.einsum("bhqk,bkhd->bqhd", signed.relu() / 0.75, v))
    assert float((signed < 0).float().mean()) == pytest.approx(0.25, abs=0.05)


def test_padding_helpers():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), bounds.tolist(), longest, used.tolist()) == ([0, 1, 5, 6, 7], [0, 2, 5], 3, [2, 3])
    assert bounds.dtype == used.dtype == torch.int32
    assert_same_with_gradients(bert_padding.pad_input(tokens, indices, 2, 4), x * mask[..., None], x)
    _, indices, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_install_gives_way_to_the_real_package_and_leaves_transformers_working(tmp_path):
    (tmp_path / "flash_attn.py").touch()
    printed = run_script(f"""
        import importlib, sys, headwise.flash_attn
        sys.path.append({str(tmp_path)!r})
        print(headwise.flash_attn.install())
        sys.path.pop()
        print(headwise.flash_attn.install(), headwise.flash_attn.install())
        from flash_attn.flash_attn_interface import flash_attn_func
        from flash_attn.bert_padding import pad_input
        from transformers.utils import is_flash_attn_2_available
        print(flash_attn_func is headwise.flash_attn.flash_attn_func, is_flash_attn_2_available())
    """)
    assert printed.split() == ["False", "True", "True", "True", "False"]
