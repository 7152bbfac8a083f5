"""docs/troubleshooting.md quotes the source's messages, and its ways to turn Headwise off work.

tests/llama turns it off in llama-cpp-python.
"""

import ast
import re
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from onnx_support import TOKENS, encoder
from small_models import CONFIGS

import headwise
import headwise.keras
import headwise.onnxruntime
import headwise.torch
import headwise.transformers

ROOT = Path(__file__).parents[2]
MESSAGES = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## Messages\n")[2]
#: What stands in backquotes in the tables' first columns, cut where a name or a number goes.
QUOTES = {
    part.strip()
    for cell in re.findall(r"^\| (.*?) \|", MESSAGES, re.M)
    for quote in re.findall(r"`(.*?)`", cell)
    for part in quote.split("…")
}
#: Whatever these are given as text reaches the user as the reason for a fallback.
REPORTERS = {"report_fallback", "fall_back", "declined", "decline", "warn"}
REPORTERS |= {"UnsupportedError", "LeaveAloneError", "KeepPaddingError", "CannotRewriteError"}


@pytest.fixture(scope="module")
def nodes():
    parts = ("_engine", "cli", "torch", "transformers", "onnxruntime", "llama_cpp")
    files = [file for part in parts for file in (ROOT / "python/headwise" / part).rglob("*.py")]
    files += [ROOT / "python/headwise" / name for name in ("keras.py", "_diagnostics/status.py")]
    return {file: list(ast.walk(ast.parse(file.read_text()))) for file in files}


def texts_in(nodes):
    return [x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)]


def test_each_quoted_message_is_in_the_source(nodes):
    texts = [text for found in nodes.values() for text in texts_in(found)]
    texts += [file.read_text() for file in (ROOT / "src/plugins/ggml").rglob("*") if file.is_file()]
    source = "\n".join(texts)
    assert len(QUOTES) > 150
    assert [quote for quote in QUOTES if quote not in source] == []


def test_each_reason_that_is_spelled_out_where_it_is_reported_is_quoted(nodes):
    # llama_cpp's errors of that name are those of `headwise inspect`.
    calls = [x for file, found in nodes.items() if file.parent.name != "llama_cpp" for x in found]
    calls = [x for x in calls if isinstance(x, ast.Call) and ast.unparse(x.func).rpartition(".")[2] in REPORTERS]
    reasons = ["…".join(texts_in(ast.walk(call.args[0]))) for call in calls if call.args]
    telling = [quote for quote in QUOTES if len(quote) >= 10]
    missing = [x for x in reasons if len(x) > 40 and not any(quote in x for quote in telling)]
    assert len(reasons) > 60
    assert missing == []


@pytest.fixture
def runs_on_headwise(calls):
    def judge(function, *arguments, **keywords):
        calls()
        function(*arguments, **keywords)
        return calls()[0] > 0

    return judge


def test_transformers_is_turned_off(runs_on_headwise, tmp_path):
    model = transformers.AutoModel.from_config(CONFIGS["bert"](), attn_implementation="headwise").eval()
    batch = {"input_ids": torch.tensor([[1, 2, 3], [4, 0, 0]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}
    assert runs_on_headwise(model, **batch) and headwise.status(model).served
    model.set_attn_implementation("sdpa")
    assert not runs_on_headwise(model, **batch) and not headwise.status(model).served

    stock = model(**batch).last_hidden_state
    headwise.transformers.unpad(model).save_pretrained(tmp_path)
    assert "Padding is skipped" in str(headwise.status(model))
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert not runs_on_headwise(loaded, **batch) and not headwise.status(loaded).unpadded
    assert torch.equal(loaded(**batch).last_hidden_state, stock)


def test_pytorch_is_turned_off(runs_on_headwise):
    model, again = (torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0) for _ in range(2))
    x = torch.randn(4, 1, 8)
    headwise.torch.enable()
    try:
        assert runs_on_headwise(model, x)
    finally:
        headwise.torch.disable()
    assert not runs_on_headwise(model, x)

    assert runs_on_headwise(headwise.torch.convert(model), x)
    again.load_state_dict(model.state_dict())
    assert not runs_on_headwise(again, x)
    torch.testing.assert_close(again(x), model(x))


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # From Keras's own `get_weights`.
def test_keras_is_turned_off(runs_on_headwise):
    ours, stock, x = (
        headwise.keras.MultiHeadAttention(2, 4),
        keras.layers.MultiHeadAttention(2, 4),
        torch.randn(1, 3, 8),
    )
    assert runs_on_headwise(ours, x, x)
    assert not runs_on_headwise(stock, x, x)
    stock.set_weights(ours.get_weights())
    torch.testing.assert_close(stock(x, x), ours(x, x))


def test_onnx_runtime_is_turned_off(runs_on_headwise):
    model = encoder().SerializeToString()
    headwise.onnxruntime.enable()
    try:
        opened_before = onnxruntime.InferenceSession(model)
    finally:
        headwise.onnxruntime.disable()
    opened_after = onnxruntime.InferenceSession(model)
    assert headwise.status(opened_before).served and runs_on_headwise(opened_before.run, None, TOKENS)
    assert not headwise.status(opened_after).served and not runs_on_headwise(opened_after.run, None, TOKENS)
    np.testing.assert_allclose(opened_before.run(None, TOKENS), opened_after.run(None, TOKENS), atol=1e-4)
