import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import headwise
from headwise.torch import MultiheadAttention, convert

flags = st.booleans()
mask_types = st.sampled_from([None, "bool", "infinite", "finite"])


def random_mask(kind, *shape):
    hidden = torch.rand(shape) < 0.3
    hidden[..., 0] = False
    if kind in (None, "bool"):
        return kind and hidden
    return (torch.randn(shape, dtype=torch.float64) * (kind == "finite")).masked_fill(hidden, -math.inf)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@given(
    st.fixed_dictionaries(
        {
            "bias": flags,
            "add_bias_kv": flags,
            "add_zero_attn": flags,
            "batch_first": flags,
            "kdim": st.sampled_from([None, 5]),
            "vdim": st.sampled_from([None, 7]),
        }
    ),
    st.fixed_dictionaries({"need_weights": flags, "average_attn_weights": flags}),
    st.sampled_from([None, 1, 3]),
    mask_types,
    mask_types,
    flags,
)
def test_it_matches_pytorch(built, called, batch, pairs, padding, mask_per_head):
    torch.manual_seed(0)
    stock = nn.MultiheadAttention(12, 3, **built, dtype=torch.float64)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = MultiheadAttention(12, 3, **built, dtype=torch.float64)
    ours.load_state_dict(stock.state_dict())
    leading = () if batch is None else (batch,)
    inputs = [
        torch.randn(*leading, *shape, dtype=torch.float64) for shape in ((4, 12), (6, stock.kdim), (6, stock.vdim))
    ]
    inputs = [x.transpose(0, 1) if leading and not stock.batch_first else x for x in inputs]
    masks = {
        "attn_mask": random_mask(pairs, *([3 * (batch or 1)] if mask_per_head else []), 4, 6),
        "key_padding_mask": random_mask(padding, *leading, 6),
    }
    results = []
    for layer in (ours, stock):
        outputs = layer(*inputs, **masks, **called)
        loss = sum(x.square().sum() for x in outputs if x is not None)
        results.append((outputs, torch.autograd.grad(loss, list(layer.parameters()))))
    torch.testing.assert_close(*results)


def test_a_head_that_sees_nothing_has_zero_weights_and_finite_gradients():
    layer = MultiheadAttention(3, 3)
    x = torch.randn(4, 1, 3, requires_grad=True)
    mask = torch.zeros(3, 4, 4, dtype=torch.bool)
    mask[1] = True
    output, weights = layer(x, x, x, attn_mask=mask, average_attn_weights=False)
    assert not weights[0, 1].any()
    assert torch.equal(output, layer(x, x, x, attn_mask=mask, need_weights=False)[0])
    gradients = torch.autograd.grad(output.sum() + weights.square().sum(), [x, *layer.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_fully_hidden_row_gives_the_output_bias():
    layer = MultiheadAttention(8, 2)
    nn.init.normal_(layer.out_proj.bias)
    x = torch.randn(3, 8)
    assert torch.equal(layer(x, x, x, torch.ones(3, dtype=torch.bool))[0], layer.out_proj.bias.expand(3, 8))


@pytest.mark.parametrize("extra_keys", [False, True])
def test_is_causal_needs_no_mask(extra_keys):
    layer = MultiheadAttention(8, 2, add_bias_kv=extra_keys, add_zero_attn=extra_keys)
    x = torch.randn(5, 2, 8)
    torch.testing.assert_close(
        layer(x, x, x, is_causal=True), layer(x, x, x, attn_mask=torch.ones(5, 5).triu(1).bool())
    )


def test_weights_are_after_dropout_and_do_not_change_the_output():
    layer = MultiheadAttention(8, 1, dropout=0.5, bias=False)
    x = torch.randn(20, 8)
    results = []
    for need_weights in (True, False):
        torch.manual_seed(1)
        results.append(layer(x, x, x, need_weights=need_weights))
    output, weights = results[0]
    assert torch.equal(output, results[1][0])
    assert (weights == 0).any()
    torch.testing.assert_close(output, layer.out_proj(weights @ x @ layer.in_proj_weight[16:].T))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("mode", ["train", "eval", "inference"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_converted_transformer_matches_the_original(mode, batch_first, calls):
    stock = nn.Transformer(16, 4, 2, 2, 32, dropout=0.0, batch_first=batch_first).train(mode == "train")
    ours = convert(copy.deepcopy(stock))
    source, target = (x if batch_first else x.transpose(0, 1) for x in (torch.randn(3, 9, 16), torch.randn(3, 7, 16)))
    padding = torch.arange(9) >= torch.tensor([[9], [4], [6]])
    masks = {
        "tgt_mask": stock.generate_square_subsequent_mask(7),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    with torch.inference_mode(mode == "inference"):
        outputs = [model(source, target, **masks) for model in (ours, stock)]
    torch.testing.assert_close(*outputs)
    assert calls() == (6, 0, 0)
    if mode == "train":
        upstream = torch.randn_like(outputs[0])
        gradients = [
            torch.autograd.grad(x, list(model.parameters()), upstream)
            for x, model in zip(outputs, (ours, stock), strict=True)
        ]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
        assert calls() == (0, 6, 0)


def test_convert_keeps_parameters_and_survives_copying_saving_and_compiling(calls):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert(convert(model)) is model
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    x = torch.randn(2, 5, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for twin in (
            copy.deepcopy(model),
            pickle.loads(pickle.dumps(model)),
            torch.load(file, weights_only=False),
            compiled,
        ):
            torch.testing.assert_close(twin(x), model(x))
            assert calls() == (2, 0, 0)


@pytest.mark.usefixtures("fresh_warnings")
def test_convert_names_the_right_switch_and_what_it_left():
    import transformers

    class Custom(nn.MultiheadAttention):
        pass

    with pytest.raises(ValueError, match='attn_implementation="headwise"'):
        convert(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)))
    with pytest.raises(ValueError, match=r"headwise\.torch\.scaled_dot_product_attention"):
        convert(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Derive Custom"):
        convert(Custom(8, 2))
    with pytest.warns(headwise.FallbackWarning, match="Custom"):
        convert(nn.ModuleList([Custom(8, 2), nn.MultiheadAttention(8, 2)]))
