"""PyTorch on the CUDA kernels. `make test-gpu` runs this on a GPU, and `make test` on their host emulation."""

import copy
import importlib
import os
import subprocess
import sys

import pytest
import torch

import headwise
import headwise.torch
from headwise._engine import cuda

DEVICE = "cpu" if cuda.is_emulated() else "cuda"
TOLERANCES = {torch.float32: (5e-6, 2e-5), torch.float16: (1e-3, 3e-3), torch.bfloat16: (8e-3, 2e-2)}
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a real GPU")


@pytest.fixture(autouse=True)
def _on_our_kernels(monkeypatch):
    """Every test must reach the device's kernels, and none may fall back."""
    assert cuda.unsupported_reason(0) is None
    monkeypatch.setitem(os.environ, "HEADWISE_STRICT", "1")
    calls, call = [], headwise._core.DeviceCall
    monkeypatch.setattr(headwise._core, "DeviceCall", lambda *arguments: calls.append(1) or call(*arguments))
    torch.manual_seed(0)
    yield
    assert calls


def error(actual, expected):
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def on_the_cpu(x):
    """float64 always goes to the CPU kernels."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.detach().cpu().double() if x.is_floating_point() else x.cpu()


def assert_matches_the_cpu(function, learned, **arguments):
    def run(given):
        given |= {name: given[name].detach().requires_grad_() for name in learned}
        output = function(**given)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
        return output, *torch.autograd.grad(output, [given[name] for name in learned], upstream)

    exact = run({name: on_the_cpu(value) for name, value in arguments.items()})
    for name, ours, theirs in zip(("output", *learned), run(arguments), exact, strict=True):
        assert error(ours, theirs) < TOLERANCES[arguments["q"].dtype][name != "output"], name


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_option_means_what_it_does_on_the_cpu(dtype):
    q, k, v = random(2, 90, 8, 40, dtype=dtype).transpose(1, 2).split([4, 2, 2], 1)
    assert_matches_the_cpu(
        headwise.attention,
        ("q", "k", "v", "bias", "sinks"),
        q=q[:, :, :70],
        k=k,
        v=v,
        mask=torch.rand(70, 90, device=DEVICE) < 0.8,
        bias=random(4, 70, 90, dtype=dtype),
        window=(50, 10),
        offset=[20, 3],
        key_lengths=[90, 77],
        segments=torch.arange(90, device=DEVICE) // 55,
        softcap=5.0,
        alibi=[0.1, 0.05, 0.02, 0.01],
        sinks=random(4, dtype=dtype),
        dropout=0.1,
        seed=2**63 + 5,
    )


def test_weights_of_chosen_rows():
    q, k = random(2, 2, 30, 16, dtype=torch.float32)
    assert_matches_the_cpu(headwise.attention_weights, ("q", "k"), q=q, k=k, causal=True, rows=[7, -1, 7])


def test_the_default_seed_follows_pytorchs_generator():
    q = random(2, 20, 16)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(headwise.attention(q, q, q, dropout=0.5))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_the_backward_pass_repeats_when_pytorch_asks():
    q, bias = random(3, 2, 70, 16).requires_grad_(), random(70, 70, dtype=torch.float32).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        runs = [torch.autograd.grad(headwise.attention(q, q, q, bias=bias).square().sum(), (q, bias)) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, later) for run in runs for first, later in zip(runs[0], run, strict=True))


def test_the_adapters_match_pytorch():
    stock = torch.nn.MultiheadAttention(32, 4, batch_first=True).double()
    ours = headwise.torch.convert(torch.nn.Sequential(copy.deepcopy(stock).float().to(DEVICE)))[0]
    x, padding = random(2, 9, 32, dtype=torch.float32), torch.arange(9) >= torch.tensor([[9], [5]])
    expected = stock(*[on_the_cpu(x)] * 3, key_padding_mask=padding)
    for actual, exact in zip(ours(x, x, x, key_padding_mask=padding.to(DEVICE)), expected, strict=True):
        assert error(actual, exact) < 1e-5

    q = random(1, 2, 20, 16, dtype=torch.float32)
    exact = torch.nn.functional.scaled_dot_product_attention(*[on_the_cpu(q)] * 3, is_causal=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        cast = headwise.torch.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert cast.dtype == torch.bfloat16 and error(cast, exact) < 8e-3
    compiled = torch.compile(headwise.torch.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    assert error(compiled(q, q, q, is_causal=True), exact) < 5e-6


def test_a_small_gpt_trains_along_eagers_loss():
    hf = pytest.importorskip("transformers")
    importlib.import_module("headwise.transformers")
    tokens = torch.randint(50, (2, 40), device=DEVICE)
    padding = (torch.arange(40) < torch.tensor([[40], [31]])).long().to(DEVICE)

    def losses(implementation):
        torch.manual_seed(1)
        config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, attn_implementation=implementation)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
        model = hf.GPT2LMHeadModel(config).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(10):
            loss = model(tokens, attention_mask=padding, labels=tokens.masked_fill(padding == 0, -100)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses("eager"))
    assert list(losses("headwise")) == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] - 0.3


def test_the_benchmark_runs():
    from headwise._diagnostics.bench import gpu
    from headwise._diagnostics.bench.shapes import Shape

    for backward in (False, True):
        shape = Shape("Small", 1, 2, 1, 70, 70, 64, causal=True, dtype="bfloat16", backward=backward, device=DEVICE)
        row = gpu.measure_on_device(shape, rounds=1, with_flex=DEVICE == "cuda")
        assert row["difference"] < 2e-2 and row["speedup"] > 0 and gpu.FLASH in row["seconds"]
        assert {"cuDNN", "memory-efficient"} <= {*row["seconds"], *row["failures"]}
        assert DEVICE == "cpu" or gpu.FLEX in row["seconds"]


@needs_gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_inputs(size):
    for queries in (1, 2100):
        q, (k, v) = random(2, 8, queries, size), random(2, 2, 2, 2100, size)
        assert_matches_the_cpu(headwise.attention, ("q", "k", "v"), q=q, k=k, v=v, causal=True, offset=2100 - queries)


@needs_gpu
def test_a_call_stays_on_the_current_stream_and_never_waits():
    q, lengths = random(2, 2, 300, 64).requires_grad_(), torch.tensor([300, 5], device=DEVICE)
    expected = headwise.attention(2 * q, q, q, key_lengths=lengths)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # A kernel on any other stream would run before its input exists.
            output = headwise.attention(q + q, q, q, key_lengths=lengths)
            headwise.attention(q, q, q, dropout=0.1).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(output, expected)


@needs_gpu
def test_a_graph_draws_fresh_dropout_at_each_replay():
    q = random(1, 2, 100, 64)
    headwise.attention(q, q, q, dropout=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = headwise.attention(q, q, q, dropout=0.5)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, output)


@needs_gpu
def test_a_batch_past_65535_and_a_tensor_past_two_to_the_31():
    q = random(70_000, 1, 256, 128).requires_grad_()
    output = headwise.attention(q, q, q, causal=True)
    (gradient,) = torch.autograd.grad(output, q, q.detach())
    last = on_the_cpu(q[-1]).requires_grad_()
    exact = headwise.attention(last, last, last, causal=True)
    assert error(output[-1], exact) < 8e-3
    assert error(gradient[-1], torch.autograd.grad(exact, last, last.detach())[0]) < 2e-2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_on_another_device_leaves_no_context_on_the_first():
    script = (
        "import torch, headwise; q = torch.ones(1, 8, 64, device='cuda:1'); headwise.attention(q, q, q).sum().item();"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    q = torch.ones(1, 8, 64, device="cuda:1")
    assert headwise.attention(q, q, q).device == q.device and torch.cuda.current_device() == 0
