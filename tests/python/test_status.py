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
        assert headwise.status(model).served
    found = headwise.status(headwise.torch.convert(model))
    assert found.served and not found.with_host


def test_what_is_no_model_has_no_status():
    with pytest.raises(TypeError, match="model is a str"):
        headwise.status("bert-base-uncased")
