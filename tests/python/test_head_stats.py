"""The C++ tests cover every option. These check the definitions and the Python API."""

import numpy as np
import pytest
import torch
from support import qkv, run_script

import headwise


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_statistics_match_pytorchs_full_weights(dtype):
    q, k, _ = qkv(2, 4, 300, 16, keys=400, kv_heads=2, dtype=dtype, grad=True)
    behind = torch.arange(300)[:, None] + 100 - torch.arange(400)
    scores = q.detach().double() @ k.detach().double().repeat_interleave(2, 1).mT / 4
    w = scores.masked_fill(behind < 0, -torch.inf).softmax(-1)
    rows = {
        "entropy": torch.special.entr(w).sum(-1),
        "mean_distance": (w * behind.abs()).sum(-1),
        "max_weight": w.amax(-1),
        "first": w[..., 0],
        **{name: (w * (behind == n)).sum(-1) for name, n in (("previous", 1), ("same", 0), ("next", -1))},
    }
    expected = {name: values.mean(-1) for name, values in rows.items()} | {"received": w.sum(-2)}
    expected["pooled"] = w.reshape(2, 4, 6, 50, 20, 20).sum(-1).mean(-2)
    expected["top_weights"], keys = w.topk(3)
    stats = headwise.head_stats(q, k, causal=True, offset=100, pooled=(6, 20), top=3)
    assert (stats.pop("top_keys") == keys).all()
    torch.testing.assert_close({name: x.double() for name, x in stats.items()}, expected, rtol=2e-5, atol=1e-7)


def test_a_head_that_looks_back_one_token():
    stats = headwise.head_stats(np.eye(8, k=-1) * 100, np.eye(8), scale=1, window=(1, 0), pooled=100, top=3)
    assert isinstance(stats["entropy"], np.ndarray)
    assert [stats[name] for name in ("previous", "same", "first", "max_weight")] == pytest.approx(
        [7 / 8, 1 / 8, 2 / 8, 1]
    )
    assert stats["pooled"].shape == (8, 8)
    assert stats["top_keys"][:2].tolist() == [[0, -1, -1], [0, 1, -1]]


def test_blind_rows_do_not_count_and_nan_stays_in_its_head():
    q = np.zeros((2, 4, 3), np.float32)
    q[1, 0] = np.nan
    stats = headwise.head_stats(q, np.ones((2, 5, 3), np.float32), mask=np.arange(4)[:, None] < 2)
    assert stats["entropy"][0] == pytest.approx(np.log(5))
    assert np.isnan([stats[name][1] for name in ("entropy", "max_weight", "mean_distance")]).all()
    for queries, keys in ((0, 3), (3, 0)):
        empty = headwise.head_stats(np.ones((2, queries, 4)), np.ones((2, keys, 4)), pooled=2, top=1)
        assert empty["entropy"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"pooled": 0}, "pooled is 0"),
        ({"top": 999}, "top is 999"),
        ({"rows": 1}, "not an option"),
        ({"targets": [[2]]}, "there are 2 keys"),
        ({"targets": [[0.5]]}, "expected integers"),
        ({"targets": [[0] * 9]}, "1 to 8"),
        ({"query_weights": [1, -1]}, "negative"),
        ({"query_weights": [1, 1, 1]}, "does not broadcast"),
    ],
)
def test_bad_options(option, message):
    with pytest.raises((ValueError, TypeError), match=message):
        headwise.head_stats(np.ones((2, 2)), np.ones((2, 2)), **option)


def test_memory_is_linear():
    script = """
        import numpy as np, headwise
        q = np.ones((12, 32768, 8), np.float32)
        print(peak_mb(lambda: headwise.head_stats(q, q, window=(512, 512), pooled=256)))
    """
    assert float(run_script(script)) < 50


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_query_weights_and_targets(dtype):
    generator = np.random.default_rng(0)
    q, k = (generator.normal(size=(2, 3, length, 8)).astype(dtype) for length in (301, 333))
    counts = generator.random((2, 1, 301)) * (generator.random((2, 1, 301)) > 0.3)
    targets = generator.integers(-100, 333, (301, 3))
    w = headwise.attention_weights(q, k).astype(np.float64)
    q[np.broadcast_to(counts == 0, q.shape[:-1])] = np.nan
    stats = headwise.head_stats(q, k, query_weights=counts, targets=targets)
    having = counts[..., None] * (targets >= 0)
    on_targets = (np.take_along_axis(w, targets.clip(0)[None, None], -1) * having).sum(-2) / having.sum(-2)
    np.testing.assert_allclose(stats["on_targets"], on_targets, rtol=2e-5)
    np.testing.assert_allclose(stats["received"], (w * counts[..., None]).sum(-2), rtol=2e-5)
    for name, rows in {"first": w[..., 0], "entropy": -(w * np.log(w)).sum(-1), "max_weight": w.max(-1)}.items():
        np.testing.assert_allclose(stats[name], (rows * counts).sum(-1) / counts.sum(-1), rtol=2e-5)
