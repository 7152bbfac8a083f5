"""What is assumed of a host is tried first, and a host that has changed gives its own result."""

import copy
import inspect
import json

import keras
import pytest
import torch
from support import qkv, run_script
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import headwise
import headwise.keras
import headwise.torch
import headwise.transformers
from headwise._engine import hosts
from headwise._engine.options import Options
from headwise.torch import _compat, _dispatch
from headwise.torch._switch import _attention, _choice

pytestmark = pytest.mark.usefixtures("fresh_warnings")


@pytest.fixture
def changed(monkeypatch):
    """Sets an attribute of a host, after which each assumption is checked anew."""

    def change(*arguments):
        monkeypatch.setattr(*arguments, raising=False)
        for assumption in hosts.ASSUMPTIONS:
            monkeypatch.setattr(assumption, "mismatch", None)

    return change


@pytest.fixture
def assume(monkeypatch):
    monkeypatch.setattr(hosts, "ASSUMPTIONS", [])
    return hosts.assumption("torch", "a name", purpose="a test", otherwise="nothing is served")


@pytest.mark.parametrize(("check", "cause"), [(lambda: False, "behaves differently"), (lambda: {}["gone"], "KeyError")])
def test_a_mismatch_is_reported(assume, check, cause):
    with pytest.warns(headwise.FallbackWarning, match=f"torch has changed a name .*{cause}.*so nothing is served"):
        assert not assume(check).holds()


@pytest.mark.parametrize("caller", ["compile", "export", "modes"])
def test_a_check_runs_once_and_outside_the_callers_modes(assume, caller):
    seen = []

    @assume
    def plain():
        x = torch.ones(2, 2) @ torch.ones(2, 2)
        seen.append((type(x), x.device.type, x.dtype, x.tolist(), torch.is_grad_enabled()))
        return True

    class Model(torch.nn.Module):
        def forward(self, x):
            return x + 1 if plain.holds() and plain.unsupported_reason() is None else x

    x = torch.zeros(1)
    if caller == "compile":
        assert torch.compile(Model(), fullgraph=True, backend="eager")(x) == 1
    elif caller == "export":
        assert torch.export.export(Model(), (x,)).module()(x) == 1
    else:
        with torch.device("meta"), torch.autocast("cpu"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            assert Model()(x) == 1
        assert counter.get_total_flops() == 0
    assert seen == [(torch.Tensor, "cpu", torch.float32, [[2, 2], [2, 2]], True)]


def test_every_assumption_holds_and_its_check_leaves_no_trace(monkeypatch, calls):
    for assumption in hosts.ASSUMPTIONS:
        monkeypatch.setattr(assumption, "mismatch", None)
    state = torch.get_rng_state()
    assert [reason for x in hosts.ASSUMPTIONS if (reason := x.unsupported_reason())] == []
    assert torch.equal(torch.get_rng_state(), state)
    assert calls() == (0, 0, 0)


def test_check_prints_each_assumption(cli):
    broken = hosts.Assumption("keras", "a name", "a test", "nothing is served", lambda: False)
    try:
        text, report = cli("check").out, cli("check", "--json").out
    finally:
        hosts.ASSUMPTIONS.remove(broken)
    assert "CHANGED this version of keras has changed a name" in text
    printed = {(host["name"], x["name"]) for host in json.loads(report)["hosts"] for x in host["assumptions"]}
    assert printed == {(x.host, x.name) for x in (*hosts.ASSUMPTIONS, broken)}


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "MATH", "EFFICIENT_ATTENTION"])
def test_a_choice_of_back_ends_is_no_change(backend, changed):
    changed(_compat.ATTENTION, "mismatch", None)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert _compat.ATTENTION.holds()
        assert _compat.SWITCH.holds()


def test_the_first_use_of_the_layer_may_be_in_an_export(changed):
    layer, x = headwise.torch.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    changed(_compat.LAYER, "mismatch", None)
    assert "headwise.attention" in str(torch.export.export(layer, (x, x, x)).graph)


def test_each_route_has_its_reason(monkeypatch):
    def route(q, options=Options(), want_lse=False):  # noqa: B008
        function, reason, is_fallback = _dispatch.choose_route(q, q, q, options, want_lse)
        return f"{function.__module__.rpartition('.')[2]}.{function.__name__}", is_fallback and reason

    x, trained = torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4, requires_grad=True)
    masked = Options(mask=torch.ones(3, 3, dtype=torch.bool))
    assert route(x, masked) == ("direct.attend", False)
    assert route(trained) == ("direct.record", False)
    assert route(x, want_lse=True) == ("eager.attend", False)
    assert route(trained, masked) == route(x, Options(bias=trained[..., :3])) == ("eager.record", False)
    with FlopCounterMode(display=False):
        assert route(x) == ("operator.attend", False)
    with torch.autograd.forward_ad.dual_level():
        assert route(torch.autograd.forward_ad.make_dual(x, x)) == ("composite.checked_attend", False)
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", "1")
    assert route(x) == ("host.attend", "HEADWISE_FORCE_FALLBACK is set")
    assert route(x, Options(softcap=1.0)) == ("eager.attend", "HEADWISE_FORCE_FALLBACK is set")


def capped_attention(q, k, v, *args, softcap=None, **kwargs):
    """A later PyTorch's."""
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores if softcap is None else softcap * (scores / softcap).tanh()).softmax(-1) @ v


@pytest.mark.parametrize("function", [headwise.torch.scaled_dot_product_attention, _attention._attention])
def test_a_new_argument_of_pytorchs_function_keeps_the_call_with_pytorch(function, monkeypatch, calls):
    inputs = qkv(1, 2, 5, 4)
    with headwise.torch.enabled():
        for name in ("stock_attention", "decomposed_attention"):
            monkeypatch.setattr(_compat, name, capped_attention)
        with pytest.warns(headwise.FallbackWarning, match="does not know: softcap"):
            assert torch.equal(function(*inputs, softcap=0.1), capped_attention(*inputs, softcap=0.1))
    assert calls() == (0, 0, 0)


def test_a_misspelt_argument_is_an_error():
    with pytest.raises(TypeError, match="is_casual"):
        headwise.torch.scaled_dot_product_attention(*qkv(1, 2, 5, 4), is_casual=True)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_replaced_kernel_leaves_a_new_keyword_to_the_stock_one(request):
    original, ours = torch.library.Library("later", "DEF"), torch.library.Library("later", "IMPL")
    # If it were only collected, PyTorch 2.10 would still list its operator, and could compile nothing afterwards.
    request.addfinalizer(original._destroy)
    original.define("fused(Tensor x, *, float? softcap=None) -> Tensor")
    original.impl("fused", lambda x, softcap=None: x + softcap, "CompositeExplicitAutograd")
    _choice.replace_kernel(ours, "later::fused", "CPU", lambda stock, x: -x)
    with headwise.torch.enabled():
        assert torch.ops.later.fused(torch.ones(())) == -1
        with pytest.warns(headwise.FallbackWarning, match="does not know: softcap"):
            assert torch.ops.later.fused(torch.ones(()), softcap=2.0) == 3


def test_a_function_that_computes_something_else_keeps_its_calls(changed, calls):
    changed(_compat, "stock_attention", lambda *x, f=_compat.stock_attention, **named: 2 * f(*x, **named))
    inputs = qkv(1, 2, 5, 4)
    with pytest.warns(headwise.FallbackWarning, match="changed scaled_dot_product_attention"):
        output = headwise.torch.scaled_dot_product_attention(*inputs)
    assert torch.equal(output, 2 * nn.functional.scaled_dot_product_attention(*inputs))
    assert calls() == (0, 0, 0)


def test_so_does_one_that_averages_where_a_query_sees_no_key(changed):
    def averaging(q, k, v, mask=None, *rest, stock=_compat.stock_attention, **named):
        is_boolean = mask is not None and mask.dtype == torch.bool
        return stock(q, k, v, torch.where(mask, 0, -1e30) if is_boolean else mask, *rest, **named)

    changed(_compat, "stock_attention", averaging)
    inputs, mask = qkv(1, 2, 5, 4), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    with pytest.warns(headwise.FallbackWarning, match="changed scaled_dot_product_attention"):
        assert torch.equal(headwise.torch.scaled_dot_product_attention(*inputs, mask), averaging(*inputs, mask))


def test_a_layer_whose_padding_mask_has_been_inverted(changed):
    def inverted(self, q, k, v, padding=None, *rest, stock=nn.MultiheadAttention.forward, **named):
        return stock(self, q, k, v, None if padding is None else ~padding, *rest, **named)

    changed(nn.MultiheadAttention, "forward", inverted)
    stock, x, real = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8), torch.tensor([[True, True, False]])
    ours = headwise.torch.convert(copy.deepcopy(stock))
    with pytest.warns(headwise.FallbackWarning, match="changed nn.MultiheadAttention"):
        assert torch.equal(ours(x, x, x, real)[0], stock(x, x, x, real)[0])
    assert not headwise.status(ours).served and "has changed" in headwise.status(ours).with_host["attention"]


@pytest.mark.parametrize("change", ["argument", "setting", "behaviour"])
def test_a_changed_pytorch_layer_gives_its_own_result(change, changed, calls):
    forward, construct = nn.MultiheadAttention.forward, nn.MultiheadAttention.__init__

    def with_gain(self, *args, gain=2.0 if change == "behaviour" else 1.0, **kwargs):
        output, weights = forward(self, *args, **kwargs)
        return output * gain * getattr(self, "gain", 1), weights

    def with_setting(self, *args, gain=1.0, **kwargs):
        construct(self, *args, **kwargs)
        self.gain = gain

    changed(nn.MultiheadAttention, "forward", with_gain)
    if change == "setting":
        changed(nn.MultiheadAttention, "__init__", with_setting)
    stock, x = nn.MultiheadAttention(8, 2, **({"gain": 3.0} if change == "setting" else {})), torch.randn(3, 1, 8)
    named = {"gain": 3.0} if change == "argument" else {}
    with pytest.warns(headwise.FallbackWarning, match="know: gain" if named else "changed nn.MultiheadAttention"):
        output, _ = headwise.torch.convert(copy.deepcopy(stock))(x, x, x, **named)
    assert torch.equal(output, stock(x, x, x, **named)[0])
    assert calls() == (0, 0, 0)


def test_capture_refuses_to_change_heads_in_a_checkpoint_that_it_cannot_follow(changed):
    changed(_compat, "RECOMPUTE", "renamed")
    inputs = qkv(1, 2, 5, 4, grad=True)
    with headwise.capture(None) as seen:
        checkpoint(headwise.attention, *inputs, use_reentrant=False)
    assert len(seen.layers) == 1
    with pytest.raises(RuntimeError, match="cannot change heads inside a checkpoint"), headwise.capture(None, [(0, 0)]):
        checkpoint(headwise.attention, *inputs, use_reentrant=False)


#: For each name that is gone while Headwise first looks: a part of the warning, and whether the kernels still run.
_RENAMED = {
    "_C._len_torch_dispatch_stack": ("how it shows its modes", False),
    "autograd.forward_ad._current_level": ("how it shows its modes", False),
    "Tensor.__dlpack_c_exchange_api__": ("DLPack", False),
    "_functorch.utils.enable_single_level_autograd_function": ("single-level", True),
    "_C._current_autograd_node": ("aten::scaled_dot_product_attention", True),
    "_assert_async": (None, True),
    "ao.quantization.get_default_custom_config_dict": (None, True),
}


def test_a_renamed_private_name_of_pytorchs_changes_no_result():
    """Each change is tried in a fork, since an import and the switch cannot be undone."""
    printed = run_script(f"""
        import json, os, warnings, torch, torch._dynamo, headwise
        from torch.utils.flop_counter import FlopCounterMode
        torch.set_num_threads(1)
        stock, x = torch.nn.functional.scaled_dot_product_attention, torch.randn(1, 2, 5, 4, dtype=torch.float64)

        def results(attend):
            loss, leaf = lambda x: attend(x, x, x).square().sum(), x.clone().requires_grad_()
            with FlopCounterMode(display=False):
                traced = torch.autograd.grad(loss(leaf), leaf)
            return attend(x, x, x), torch.autograd.grad(loss(leaf), leaf), torch.func.grad(loss)(x), traced

        expected = results(stock)
        for path in {list(_RENAMED)}:
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0, path
                continue
            *owner, name = ["torch", *path.split(".")]
            owner = eval(".".join(owner))
            value = getattr(owner, name)
            delattr(owner, name) if name != "__dlpack_c_exchange_api__" else setattr(owner, name, None)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                headwise.torch.enable()
                setattr(owner, name, value)  # PyTorch itself would know the new name.
                for attend in (stock, headwise.attention, headwise.torch.scaled_dot_product_attention):
                    torch.testing.assert_close(results(attend), expected)
            said = " ".join(str(x.message) for x in caught if x.category is headwise.FallbackWarning)
            print(json.dumps([said, headwise.call_counts()["backward"] > 0]), flush=True)
            os._exit(0)
    """)
    for line, (cause, is_served) in zip(printed.splitlines(), _RENAMED.values(), strict=True):
        said, was_served = json.loads(line)
        assert (cause in said if cause else not said, was_served) == (True, is_served), said


def test_capture_finds_the_layers_that_keras_keeps_in_lists(changed):
    class Stack(keras.Layer):
        def call(self, x):
            return self.parts[0](x, x)

    model, x = Stack(), torch.randn(1, 5, 8)
    model.parts = [headwise.keras.MultiHeadAttention(2, 4)]
    model(x)
    with headwise.capture(model) as captured:
        model(x)
    assert captured.weights(0).shape == (2, 5, 5)
    changed(keras.Layer, "_flatten_layers", lambda self, **_: [self])
    with pytest.warns(headwise.FallbackWarning, match="has changed _flatten_layers"), headwise.capture(model):
        pass


@pytest.mark.parametrize("change", ["argument", "renamed", "behaviour", "setting"])
def test_a_changed_keras_layer_gives_its_own_result(change, changed, calls):
    kind = keras.layers.MultiHeadAttention
    compute, softmax, config = kind._compute_attention, kind._masked_softmax, kind.get_config

    def with_gain(self, query, key, value, attention_mask, training, return_attention_scores, gain=2.0, **kwargs):
        return compute(self, query, key, value * gain, attention_mask, training, return_attention_scores, **kwargs)

    if change == "argument":
        changed(kind, "_compute_attention", with_gain)
    elif change == "renamed":
        source = inspect.getsource(kind.call).replace("_compute_attention(", "_attention_of(")
        exec(f"if True:\n{source}", names := dict(vars(inspect.getmodule(kind))))
        changed(kind, "call", names["call"])
        changed(kind, "_attention_of", with_gain)
    else:
        changed(
            kind,
            "_masked_softmax",
            lambda self, *x: softmax(self, *x) * getattr(self, "gain", 1 + (change != "setting")),
        )
    if change == "setting":
        changed(headwise.keras, "_NEW_SETTINGS", {"gain": 1})
        changed(kind, "get_config", lambda self: config(self) | {"gain": getattr(self, "gain", 1)})
    x = torch.randn(2, 5, 8)
    stock, ours = (each(2, 4, dropout=0.1) for each in (kind, headwise.keras.MultiHeadAttention))
    for layer in (stock, ours):
        layer.build(x.shape, x.shape)
        layer.gain = 3
    ours.set_weights(stock.get_weights())
    mask = torch.rand(2, 5, 5) < 0.8
    with pytest.warns(headwise.FallbackWarning, match="know: gain" if change == "setting" else "keras has changed"):
        assert torch.equal(ours(x, x, attention_mask=mask), stock(x, x, attention_mask=mask))
    assert calls() == (0, 0, 0)


def test_a_keras_whose_causal_mask_puts_the_last_query_at_the_last_key(changed):
    def causal_mask(self, query, value):
        queries, keys = query.shape[1], value.shape[1]
        return torch.ones(1, queries, keys, dtype=torch.bool).tril(keys - queries)

    changed(keras.layers.MultiHeadAttention, "_compute_causal_mask", causal_mask)
    stock, ours = (each.MultiHeadAttention(2, 4, dropout=0.1) for each in (keras.layers, headwise.keras))
    query, value = torch.randn(2, 3, 8), torch.randn(2, 7, 8)
    for layer in (stock, ours):
        layer.build(query.shape, value.shape)
    ours.set_weights(stock.get_weights())
    with pytest.warns(headwise.FallbackWarning, match="keras has changed"):
        assert torch.equal(ours(query, value, use_causal_mask=True), stock(query, value, use_causal_mask=True))
