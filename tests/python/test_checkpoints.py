"""The table of docs/checkpoints.md, against the sweep's lists of classes and against the checkpoints themselves."""

import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import error
from sweep import lists
from sweep.compare import Outcome

import headwise
from headwise.transformers import unpad

DOCS = Path(__file__).parents[2] / "docs"
TEXTS = ["Attention lets every token look at all the others, however far apart they stand.", "Short one."]


def rows(text, columns):
    """Those of the table with so many columns, without its header."""
    cells = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return [row for row in cells if len(row) == columns][1:]


def results(text):
    return {name: result for name, _, result in rows(text[text.index("\n| Class ") :], 3)}


CHECKPOINTS = rows((DOCS / "checkpoints.md").read_text(), 6)


def test_the_table_agrees_with_the_sweep():
    served, unpadded = (results((DOCS / f"{x}-models.md").read_text()) for x in ("transformers", "unpadded"))
    answers = {"Served": "Yes", "Not served": "No", "Unpadded": "Yes", "Refused": "No"}
    assert len(CHECKPOINTS) > 25
    for _, name, kind, *stated, basis in CHECKPOINTS:
        assert stated == [answers[served[kind]], answers[unpadded[kind]]], name
        assert basis in ("Real weights", "Its class")


def test_the_sweep_writes_one_class_to_a_line():
    family = {"BModel": Outcome("not built"), "AModel": Outcome("served"), "CModel": Outcome("served")}
    text = lists.page_text(lists.SERVED, {"family": family})
    assert results(text) == {"AModel": "Served", "BModel": "Not checked", "CModel": "Served"}
    assert "| Served | 2 |" in text


def inputs_of(model, name):
    if model.main_input_name == "input_ids":
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    else:
        shapes = {"pixel_values": (1, 3, 224, 224), "input_features": (1, 80, 3000), "input_values": (1, 16000)}
        inputs = {model.main_input_name: torch.randn(shapes[model.main_input_name])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.arange(4).expand(len(inputs[model.main_input_name]), -1)
    return inputs


@pytest.mark.pretrained
@pytest.mark.usefixtures("free_calls")
@pytest.mark.parametrize(("name", "kind", "served", "unpadded"), [x[1:5] for x in CHECKPOINTS if x[5] != "Its class"])
@torch.no_grad()
def test_real_weights(name, kind, served, unpadded):
    model = getattr(hf, kind).from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    inputs = inputs_of(model, name)
    eager = model(**inputs)[0]
    mask = inputs.get("attention_mask")
    real = mask.bool() if mask is not None and mask.shape == eager.shape[:2] else ...

    with warnings.catch_warnings():
        warnings.simplefilter("error" if served == "Yes" else "ignore", headwise.FallbackWarning)
        model.set_attn_implementation("headwise")
    before = headwise.call_counts()["forward"]
    assert error(model(**inputs)[0][real], eager[real]) < 1e-4
    assert (headwise.call_counts()["forward"] > before) == headwise.status(model).served == (served == "Yes")

    if unpadded == "Yes":
        assert error(unpad(model)(**inputs)[0][real], eager[real]) < 1e-4
        assert headwise.status(model).unpadded
    else:
        with pytest.raises(ValueError, match="cannot unpad"):
            unpad(model)
