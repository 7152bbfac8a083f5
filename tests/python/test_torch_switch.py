import copy
import inspect
import threading
import warnings

import pytest
import torch
import transformers as hf
from model_checks import padded_tokens
from support import error, qkv
from test_transformers import DECODERS
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as bound_early

import headwise
from headwise.torch import enabled


@pytest.fixture(autouse=True)
def _even_where_slower(monkeypatch):
    """These calls are tiny."""
    monkeypatch.setenv("HEADWISE_STRICT", "1")


def with_gradients(function, *inputs):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), [x for x in inputs if x.requires_grad])]


def assert_switch_changes_nothing(run, calls, counts, tolerance=1e-5):
    expected = run()
    assert calls() == (0, 0, 0)
    with enabled():
        actual = run()
    assert calls() == counts
    for x, y in zip(actual, expected, strict=True):
        assert x.dtype == y.dtype
        assert (x - y).norm() <= tolerance * y.norm().clamp(min=1)


def test_it_reaches_other_threads_and_torchscript(calls):
    def attend(q: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(q, q, q)

    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(attend) if hasattr(torch.jit, "script") else attend  # PyTorch 2.16 has none.
    with enabled():
        thread = threading.Thread(target=bound_early, args=qkv(2, 2, 8, 4))
        thread.start(), thread.join()
        scripted(torch.randn(2, 2, 8, 4))
        with torch.inference_mode():
            bound_early(*qkv(2, 2, 8, 4))
    assert calls() == (3, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_pytorchs_own_samples(calls, dtype):
    """16-bit results have at most twice the error of PyTorch's, and wider ones are within the contract's bounds."""
    from torch.testing._internal.common_methods_invocations import op_db

    def results(inputs, keywords):
        output = bound_early(*inputs, **keywords | {"dropout_p": 0.0})
        gradient = torch.arange(output.numel()).remainder(5).sub(2).view(output.shape)
        return [output, *torch.autograd.grad(output, inputs, gradient.to(output.dtype))]

    def widened(x):
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    info = next(x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        inputs = [sample.input, *sample.args]
        exact = results([x.double() for x in inputs], {name: widened(x) for name, x in sample.kwargs.items()})
        stock = results(inputs, sample.kwargs)
        with enabled():
            assert bound_early(*inputs, **sample.kwargs).shape == exact[0].shape
            actual = results(inputs, sample.kwargs)
        assert calls()[1] == 1
        for x, y, z in zip(actual, exact, stock, strict=True):
            assert x.dtype == dtype
            bound = {torch.float64: 1e-12, torch.float32: 2e-5}.get(dtype)
            assert (x - y).norm() <= (2 * (z - y).norm() if bound is None else bound * y.norm().clamp(min=1))


Q, K, V = qkv(2, 4, 8, 4, keys=6)
WRONG = {
    "types": ((Q, K.double(), V), {}),
    "integers": ((Q.long(), K.long(), V.long()), {}),
    "sizes": ((Q, K[..., :3], V), {}),
    "batches": ((Q, K.repeat(2, 1, 1, 1)[:3], V.repeat(2, 1, 1, 1)[:3]), {}),
    "heads": ((Q, K[:, :2], V[:, :2]), {}),
    "groups": ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}),
    "vectors": ((Q[0, 0, 0], K[0, 0, 0], V[0, 0, 0]), {}),
    "mask's shape": ((Q, K, V, torch.ones(8, 5)), {}),
    "mask's type": ((Q, K, V, torch.ones(8, 6).long()), {}),
    "mask's axes": ((Q, K, V, torch.ones(3, 2, 4, 8, 6)), {}),
    "dropout": ((Q, K, V), {"dropout_p": 1.5}),
}


@pytest.mark.parametrize("name", WRONG)
def test_errors_stay_pytorchs(name):
    args, keywords = WRONG[name]
    with pytest.raises((RuntimeError, IndexError)) as expected:
        bound_early(*args, **keywords)
    with enabled(), pytest.raises(expected.type) as actual:
        bound_early(*args, **keywords)
    assert actual.type is expected.type
    assert str(actual.value) == str(expected.value)


@pytest.mark.usefixtures("fresh_warnings")
def test_what_we_cannot_do_stays_with_pytorch_and_does_not_recurse(calls, monkeypatch):
    monkeypatch.delenv("HEADWISE_STRICT")
    wide = qkv(1, 1, 2, 1100)
    expected = bound_early(*wide)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", headwise.torch.scaled_dot_product_attention)
    with enabled(), pytest.warns(headwise.FallbackWarning, match="1,?024"):
        assert torch.equal(bound_early(*wide), expected)
        assert torch.equal(functional.scaled_dot_product_attention(*wide), expected)
    with enabled(), pytest.warns(headwise.FallbackWarning, match="unusual"):
        assert bound_early(Q[:, :1], K, V).shape == Q.shape
    with enabled(), sdpa_kernel(SDPBackend.MATH):
        bound_early(Q, K, V)
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", "1")
    with enabled(), pytest.warns(headwise.FallbackWarning):
        assert error(functional.scaled_dot_product_attention(Q, K, V), bound_early(Q, K, V)) < 1e-6
    assert calls() == (0, 0, 0)


@pytest.mark.usefixtures("fresh_warnings")
def test_what_we_would_do_more_slowly_stays_with_pytorch(calls, monkeypatch):
    monkeypatch.delenv("HEADWISE_STRICT")
    with enabled():
        with pytest.warns(headwise.FallbackWarning, match="faster on heads of size"):
            bound_early(*qkv(1, 1, 64, 512))
        with pytest.warns(headwise.FallbackWarning, match="need_weights=False"), torch.no_grad():
            nn.MultiheadAttention(4, 2, batch_first=True).eval()(*[Q[0]] * 3)
        assert calls() == (0, 0, 0)
        with_gradients(bound_early, *qkv(8, 2, 1, 72, keys=513, grad=True))
    assert calls() == (1, 1, 0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_follows_the_switch(backend, calls):
    inputs = qkv(2, 4, 9, 8, kv_heads=2, grad=True)
    mask = torch.rand(9, 9) < 0.7
    function = torch.compile(lambda *x: bound_early(*x, enable_gqa=True, is_causal=True), backend=backend)
    assert_switch_changes_nothing(lambda: with_gradients(function, *inputs), calls, (1, 1, 0))
    if backend == "aot_eager":
        with enabled():
            masked = torch.compile(lambda *x: bound_early(*x, mask, enable_gqa=True), backend=backend, fullgraph=True)
            dropping = torch.compile(lambda *x: bound_early(*x, None, 0.5, enable_gqa=True), backend=backend)
            actual = with_gradients(masked, *inputs)
            with_gradients(dropping, *inputs)
            unbatched = torch.compile(lambda q, k, v: bound_early(q[0, :2], k[0], v[0, ..., :3]), backend=backend)
            with_gradients(unbatched, *inputs)
        assert calls() == (3, 3, 0)
        torch.testing.assert_close(actual, with_gradients(masked, *inputs))


def test_transforms_autocast_and_export(calls):
    q, k, v = qkv(3, 2, 2, 8, 4)
    gradient = torch.func.grad(lambda *x: bound_early(*x).sin().sum())
    with warnings.catch_warnings(action="ignore"):
        assert_switch_changes_nothing(lambda: [gradient(q[0], k[0], v[0])], calls, (1, 1, 0))
    autocast = torch.autocast("cpu")(lambda: [bound_early(q, k, v)])
    assert_switch_changes_nothing(autocast, calls, (1, 0, 0), 1e-2)
    with enabled():
        mapped = torch.vmap(bound_early)(q, k, v)
        program = torch.export.export(nn.TransformerEncoderLayer(8, 2, 8), (torch.randn(5, 2, 8),))
    assert error(mapped, bound_early(q, k, v)) < 1e-6
    assert "headwise" not in str(program.graph)


@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_the_eval_path_of_multihead_attention(need_weights, calls):
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True).eval(), torch.randn(3, 7, 16)
    padding, later = torch.arange(7) >= torch.tensor([[7], [2], [5]]), torch.ones(7, 7).bool().triu(1)
    for keywords in (
        {},
        {"key_padding_mask": padding, "average_attn_weights": False},
        {"attn_mask": later},
        {"attn_mask": later, "key_padding_mask": padding},
    ):

        def run(keywords=keywords):
            return layer(x, x, x, need_weights=need_weights, **keywords)[: 1 + need_weights]

        assert_switch_changes_nothing(run, calls, (0, 0, 1) if need_weights else (1, 0, 0))


@pytest.mark.filterwarnings("ignore:.*nested", "ignore:.*Nested")
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder_in_eval_and_training(norm_first, calls):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0, batch_first=True, norm_first=norm_first), 2)
    x, padding = torch.randn(3, 7, 16, requires_grad=True), torch.arange(7) >= torch.tensor([[7], [2], [5]])
    assert_switch_changes_nothing(lambda: with_gradients(lambda x: model(x, None, padding), x), calls, (2, 2, 0), 1e-4)
    model.eval()
    for masks in ((), (None, padding), (nn.Transformer.generate_square_subsequent_mask(7),)):
        assert_switch_changes_nothing(torch.no_grad()(lambda masks=masks: [model(x, *masks)]), calls, (2, 0, 0))


def test_a_transformers_model_on_sdpa(calls):
    model = hf.AutoModel.from_config(copy.deepcopy(DECODERS["llama"]), attn_implementation="sdpa")
    mask, embedded = padded_tokens("left")["attention_mask"], torch.randn(2, 20, 32, requires_grad=True)

    def run():
        return with_gradients(lambda x: model(inputs_embeds=x, attention_mask=mask)[0], embedded)

    assert_switch_changes_nothing(run, calls, (2, 2, 0))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
def test_varlen_attn(window, calls):
    has_windows = "window_size" in inspect.signature(varlen_attn).parameters
    if not has_windows and window[0] >= 0:
        pytest.skip("this PyTorch's varlen_attn has no windows")
    keywords = {"window_size": window} if has_windows else {"is_causal": window[1] == 0}
    query_starts, key_starts = torch.tensor([[0, 3, 3, 10], [0, 5, 6, 13]], dtype=torch.int32)
    inputs = [torch.randn(tokens, 4, 8, requires_grad=True) for tokens in (12, 16, 16)]  # Some are spare.

    def one_by_one(q, k, v):
        outputs = []
        for rows, keys in ((slice(0, 3), slice(0, 5)), (slice(3, 10), slice(6, 13))):
            ahead = torch.arange(keys.start, keys.stop) - keys.stop - torch.arange(rows.start, rows.stop)[:, None]
            ahead += rows.stop
            mask = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
            outputs.append(bound_early(*(x.transpose(0, 1) for x in (q[rows], k[keys], v[keys])), mask))
        return torch.cat([*outputs, torch.zeros(4, 2, 8)], 1).transpose(0, 1)

    def ragged(*x):
        return varlen_attn(*x, query_starts, key_starts, 7, 7, **keywords)

    with pytest.raises(NotImplementedError):
        ragged(*inputs)
    with enabled():
        actual = with_gradients(ragged, *inputs)
        compiled = with_gradients(torch.compile(ragged, backend="aot_eager", fullgraph=True), *inputs)
    assert calls() == (2, 2, 0)
    torch.testing.assert_close(actual, with_gradients(one_by_one, *inputs))
    torch.testing.assert_close(compiled, actual)
