"""The path for devices without kernels. test_contract.py and test_errors.py run on it too."""

import sys

import pytest
import torch
from support import qkv, run_script
from torch.nn import functional

import headwise
import headwise.torch
from headwise._engine.options import KEYWORDS
from headwise.torch._routes import host


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", "1")


@pytest.fixture
def fused_calls(monkeypatch):
    """The mask and the causal flag of each call of PyTorch's attention."""
    seen, stock = [], functional.scaled_dot_product_attention
    monkeypatch.setattr(host, "stock_attention", lambda *x, **named: seen.append((x[3], x[5])) or stock(*x, **named))
    return seen


@pytest.mark.usefixtures("fresh_warnings")
def test_it_says_so_and_calls_no_kernel(calls):
    with pytest.warns(headwise.FallbackWarning, match="HEADWISE_FORCE_FALLBACK"):
        headwise.attention(*qkv(2, 5, 4, grad=True), softcap=2.0).sum().backward()
    assert calls() == (0, 0, 0)


@pytest.mark.parametrize(
    ("queries", "options", "causal"),
    [
        (9, {}, False),
        (9, {"causal": True}, True),
        (1, {"causal": True, "offset": 8}, False),
        (1, {"window": (3, 0), "offset": 8}, False),
    ],
)
def test_pytorchs_fused_attention_gets_no_mask_that_it_does_not_need(queries, options, causal, fused_calls):
    headwise.attention(*qkv(2, 4, queries, 8, keys=9, kv_heads=2), **options)
    assert fused_calls == [(None, causal)]


def test_the_switches_go_to_it_too(fused_calls):
    x, layer = torch.randn(5, 2, 8), headwise.torch.MultiheadAttention(8, 2)
    layer(x, x, x, need_weights=False, is_causal=True)
    headwise.torch.scaled_dot_product_attention(x, x, x, torch.eye(2, dtype=torch.bool), is_causal=True)
    assert len(fused_calls) == 2


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (2, 1), "key_lengths": torch.tensor([5, 3])}, {"softcap": 2.0}]
)
def test_it_compiles_and_maps(options):
    def loss(q, k, v):
        return headwise.attention(q, k, v, **options).square().sum()

    inputs = qkv(2, 4, 5, 8, kv_heads=2, grad=True)
    expected = torch.autograd.grad(loss(*inputs), inputs)
    torch.testing.assert_close(
        torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(*inputs), inputs), expected
    )
    mapped = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*(x[None] for x in inputs))
    torch.testing.assert_close(tuple(x[0] for x in mapped), expected)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (2, 1), "softcap": 2.0}])
def test_an_exported_program_has_only_standard_operators(options):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return headwise.attention(q, k, v, **options)

    program = torch.export.export(
        Attend(), tuple(qkv(2, 4, 5, 8)), dynamic_shapes=[{2: torch.export.Dim("length")}] * 3
    )
    assert not [node for node in program.graph.nodes if "headwise" in str(node.target)]
    inputs = qkv(2, 4, 9, 8)
    torch.testing.assert_close(program.module()(*inputs), Attend()(*inputs))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_linear():
    printed = run_script("""
        import torch, headwise
        def train(length, **options):
            inputs = [torch.randn(1, heads, length, 8, requires_grad=True) for heads in (2, 1, 1)]
            headwise.attention(*inputs, **options).sum().backward()
        for options in ({"softcap": 30.0}, {"causal": True}, {"window": (99, 0)}, {"causal": True, "key_lengths": 99}):
            train(99, **options)
            print(peak_mb(lambda: train(8192, **options)))
    """)
    assert len(printed.split()) == 4
    assert max(map(float, printed.split())) < 256  # The scores alone are 512.


OPTION_VALUES = {
    "mask": torch.eye(9) == 0,
    "bias": torch.eye(9),
    "causal": True,
    "window": (1, 2),
    "offset": -2,
    "key_lengths": torch.tensor([5, 7]),
    "segments": torch.arange(9).expand(2, 9) // 4,
    "scale": 2.0,
    "softcap": 1.0,
    "alibi": torch.tensor([0.5, 1.0, 2.0]),
    "sinks": torch.zeros(3),
    "dropout": 0.5,
    "seed": 2,
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_every_option_has_the_same_effect_as_on_the_kernels(name, monkeypatch):
    inputs = qkv(2, 3, 9, 4, dtype=torch.float64, grad=True)

    def results(**options):
        output = headwise.attention(*inputs, **{"window": (5, 5), "dropout": 0.1, "seed": 1} | options)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    composite = results(**{name: OPTION_VALUES[name]})
    assert not torch.allclose(composite[0], results()[0])
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", "0")
    torch.testing.assert_close(results(**{name: OPTION_VALUES[name]}), composite)
