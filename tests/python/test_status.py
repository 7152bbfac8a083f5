import pytest
import torch

import headwise
import headwise.torch


def test_a_pytorch_module_is_served_once_converted_or_under_the_switch():
    model = torch.nn.TransformerEncoderLayer(8, 2)
    found = headwise.status(model)
    assert (found.served, found.unpadded, list(found.with_host)) == (False, False, ["MultiheadAttention"])
    assert "does not run on Headwise" in str(found) and "not converted" in str(found)
    with headwise.torch.enabled():
        assert headwise.status(model).served and not headwise.status(model).with_host
    found = headwise.status(headwise.torch.convert(model))
    assert found.served and not found.with_host


def test_the_switch_admits_that_a_layer_which_returns_its_weights_stays_with_pytorch():
    model, x = torch.nn.ModuleList([torch.nn.MultiheadAttention(8, 2)]), torch.randn(4, 1, 8)
    with headwise.torch.enabled():
        before = headwise.call_counts()["forward"]
        model[0](x, x, x)
        assert headwise.call_counts()["forward"] == before
        assert "need_weights=False" in headwise.status(model).with_host["MultiheadAttention"]
        model[0](x, x, x, need_weights=False)
        assert headwise.call_counts()["forward"] == before + 1
        assert not headwise.status(headwise.torch.convert(model)).with_host


def test_what_is_no_model_has_no_status():
    with pytest.raises(TypeError, match="model is a str"):
        headwise.status("bert-base-uncased")
