"""Autograd, autocast, checkpointing, compilation, export and functional transforms."""

import io
from functools import partial

import pytest
import torch
from support import qkv
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import headwise
from headwise._engine.options import collect
from headwise.torch import _framework, _ops, scaled_dot_product_attention

OPTIONS = {"causal": True, "window": (3, None), "offset": 1, "softcap": 2.0, "dropout": 0.2, "seed": 4}


def leaves(bias_shape=(4, 5, 6), dtype=torch.float64):
    extras = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (bias_shape, (4,)))
    return [*qkv(2, 4, 5, 3, keys=6, kv_heads=2, dtype=dtype, grad=True), *extras]


def with_everything(q, k, v, bias, sinks):
    return headwise.attention(q, k, v, bias=bias, sinks=sinks, key_lengths=[6, 4], return_lse=True, **OPTIONS)


def outputs_and_gradients(function, inputs):
    output, lse = function(*inputs)
    return output, lse, *torch.autograd.grad(output.square().sum() + lse.sum(), inputs)


@pytest.mark.parametrize("bias_shape", [(4, 5, 6), (2, 1, 1, 6), (5, 1), ()])
def test_gradcheck(bias_shape):
    def weights(q, k, bias, sinks):
        return headwise.attention_weights(q, k, bias=bias, sinks=sinks, rows=[4, 1, 4], **OPTIONS)

    q, k, v, bias, sinks = leaves(bias_shape)
    assert torch.autograd.gradcheck(with_everything, (q, k, v, bias, sinks))
    assert torch.autograd.gradcheck(weights, (q, k, bias, sinks))


@pytest.mark.parametrize("weights", [False, True])
def test_opcheck(weights):
    q, k, v, bias, sinks = leaves(dtype=torch.float32)
    q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    options = collect(_framework, q, {"bias": bias, "sinks": sinks, **OPTIONS})
    rows, v = (torch.tensor([0, 3]), None) if weights else (None, v)
    arguments = _ops.arguments(q, k, v, options, rows, True, True)
    assert set(torch.library.opcheck(_ops.attention, tuple(arguments)).values()) == {"SUCCESS"}
    output, lse, statistics = _ops.attention(*arguments)
    wanted = [True, False, not weights, True, True]
    arguments = _ops.arguments(q, k, v, options, rows, output, statistics, output, lse, wanted)
    arguments = tuple(x.detach() if torch.is_tensor(x) else x for x in arguments)
    assert set(torch.library.opcheck(_ops.attention_backward, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("queries", [1, 40])
def test_the_direct_route_and_the_operator_give_the_same_bits_and_layout(queries):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(2, 4, queries, 16, keys=1000)]
    direct = headwise.attention(*inputs)
    q = inputs[0].requires_grad_()
    with_autograd = headwise.attention(*inputs)
    through_operator = _ops.attention(*_ops.arguments(*inputs, collect(_framework, q, {}), None, False, True))[0]
    for output in (direct, with_autograd, through_operator):
        assert torch.equal(output, direct)
        assert output.transpose(1, 2).is_contiguous()
    with FlopCounterMode(display=False):  # Any dispatch mode sends the backward pass through its operator.
        (expected,) = torch.autograd.grad(through_operator, q, direct)
    assert torch.equal(torch.autograd.grad(with_autograd, q, direct)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("wanted", [(0, 1, 2), (1,)])
def test_direct_gradients_are_those_of_the_eager_route_for_any_layout(wanted, dtype):
    q, k, v = qkv(2, 4, 3, 16, keys=70, kv_heads=2, dtype=dtype)
    inputs = [q.mT.contiguous().mT, k[:1].transpose(1, 2).contiguous().transpose(1, 2), v[..., :5]]
    sources = [inputs[index].requires_grad_() for index in wanted]
    direct = headwise.attention(*inputs)
    eager = headwise.attention(*inputs, return_lse=True)[0]
    assert type(direct.grad_fn) is not type(eager.grad_fn)
    for ours, theirs in zip(*(torch.autograd.grad(x.sum(), sources) for x in (direct, eager)), strict=True):
        assert torch.equal(ours, theirs)
        assert ours.stride()[1:] == theirs.stride()[1:]


def test_the_direct_route_notices_an_input_that_changed_before_the_backward_pass():
    q, k, v = qkv(1, 2, 3, 8)
    output = headwise.attention(q.requires_grad_(), k, v)
    k += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("index", range(5))
def test_one_gradient_alone_equals_its_share_of_all(index):
    inputs = leaves()
    expected = outputs_and_gradients(with_everything, inputs)[2 + index]
    output, lse = with_everything(*(x if i == index else x.detach() for i, x in enumerate(inputs)))
    assert torch.equal(torch.autograd.grad(output.square().sum() + lse.sum(), inputs[index])[0], expected)


def test_autocast_casts_as_pytorch_does():
    inputs = qkv(2, 9, 8, grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = scaled_dot_product_attention(*inputs, torch.zeros(9, 9))
        assert headwise.attention(*(x.double() for x in inputs)).dtype == torch.float64
    assert torch.equal(output, headwise.attention(*(x.bfloat16() for x in inputs)))
    assert torch.autograd.grad(output.sum(), inputs)[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    gradients = []
    inputs = qkv(2, 20, 8, grad=True)
    for wrap in (lambda function, *xs: function(*xs), partial(checkpoint, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs[0].grad = None
        wrap(partial(headwise.attention, dropout=0.5), *inputs).square().sum().backward()
        gradients.append(inputs[0].grad)
    assert torch.equal(*gradients)


@pytest.mark.slow
def test_inductor_compiles_the_whole_graph(calls):
    inputs = leaves(dtype=torch.float32)
    compiled = outputs_and_gradients(torch.compile(with_everything, fullgraph=True), inputs)
    assert calls() == (1, 1, 0)
    torch.testing.assert_close(compiled, outputs_and_gradients(with_everything, inputs))


def test_one_compiled_graph_serves_every_length_with_fresh_dropout():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def step(q, k, v):
        attended = headwise.attention(q, k, v, causal=True, offset=k.shape[-2] - q.shape[-2])
        return attended, scaled_dot_product_attention(q, k, v, dropout_p=0.5, is_causal=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for queries, keys in ((5, 9), (7, 20), (12, 13)):
        inputs = qkv(2, 3, queries, 8, keys=keys)
        assert torch.equal(compiled(*inputs)[0], step(*inputs)[0])
    assert len(graphs) == 1
    assert not torch.equal(compiled(*inputs)[1], compiled(*inputs)[1])


class Cached(torch.nn.Module):
    def forward(self, q, k):
        return headwise.attention(q, k, k, causal=True, offset=k.shape[-2] - q.shape[-2])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_saves_and_trains_on_other_lengths(strict):
    free = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Cached(), tuple(qkv(2, 3, 5, 8, keys=9)[:2]), dynamic_shapes=(free, free), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    inputs = qkv(2, 3, 11, 8, keys=30, grad=True)[:2]
    results = [module(*inputs) for module in (torch.export.load(file).module(), Cached())]
    assert torch.equal(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))


@pytest.mark.parametrize(
    "mapped", [(0, 0, 0, 0, 0), (1, None, None, None, None), (None, None, 2, 0, None), (None,) * 4 + (1,)]
)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_vmap_and_per_sample_gradients_equal_a_loop(mapped, dropout):
    def loss(q, k, v, bias, sinks):
        output, lse = headwise.attention(
            q, k, v, bias=bias, sinks=sinks, return_lse=True, **(OPTIONS | {"dropout": dropout})
        )
        return output.square().sum() + lse.sum()

    samples = [leaves() for _ in range(3)]
    samples = [
        [x if axis is not None else first for x, first, axis in zip(sample, samples[0], mapped, strict=True)]
        for sample in samples
    ]
    stacked = [
        parts[0] if axis is None else torch.stack(parts, axis)
        for parts, axis in zip(zip(*samples, strict=True), mapped, strict=True)
    ]
    losses = torch.stack([loss(*sample) for sample in samples])
    each = [
        torch.stack(parts)
        for parts in zip(*(torch.autograd.grad(loss(*sample), sample) for sample in samples), strict=True)
    ]
    mapped_losses = torch.vmap(loss, mapped)(*stacked)
    torch.testing.assert_close(mapped_losses, losses)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), samples[0]) for x in (mapped_losses, losses)))
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss, tuple(range(5))), mapped)(*stacked), each)


def test_vmap_over_matrices_and_with_each_kind_of_randomness():
    q = torch.randn(1, 9, 4).expand(3, 9, 4)
    torch.testing.assert_close(torch.vmap(headwise.attention)(q, q, q), headwise.attention(q, q, q))
    same, different = (
        torch.vmap(partial(headwise.attention, dropout=0.5), randomness=kind)(q, q, q) for kind in ("same", "different")
    )
    assert torch.equal(same[0], same[1])
    assert not torch.equal(different[0], different[1])


def test_jacrev_matches_pytorch():
    inputs = qkv(2, 4, 3, dtype=torch.float64)
    stock = torch.func.jacrev(lambda q, k, v: (q @ k.mT / 3**0.5).softmax(-1) @ v, (0, 1, 2))
    torch.testing.assert_close(torch.func.jacrev(headwise.attention, (0, 1, 2))(*inputs), stock(*inputs))


def test_derivatives_that_do_not_exist_are_clear_errors():
    q, k, v = qkv(2, 5, 4)
    for name in ("alibi", "scale"):
        with pytest.raises(ValueError, match=f"{name} requires a gradient"):
            headwise.attention(q, k, v, **{name: torch.ones((), requires_grad=True)})
