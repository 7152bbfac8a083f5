"""`headwise compare`, on small models. tests/llama has those in GGUF."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import transformers
from onnx_exports import export
from onnx_support import difference_in, encoder
from tokenizers import Tokenizer, models, pre_tokenizers

import headwise
from headwise._diagnostics.compare import runner
from headwise._diagnostics.compare.texts import mixed_lengths, read_texts

pytestmark = pytest.mark.usefixtures("fresh_warnings", "in_process")
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}


def tokenizer():
    made = Tokenizer(models.WordLevel({"[PAD]": 0, "?": 1, "a": 3, "the": 4, "is": 5}, "?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


@pytest.fixture
def speedup(monkeypatch):
    """Sets the times, so that the verdict does not depend on the machine."""

    def measure(job, *inputs):
        return replace(
            outcome := stock(job, *inputs),
            seconds=1e-3 / ratios[-1] if outcome.is_served or outcome.is_unpadded else 1e-3,
        )

    stock, ratios = runner.measure, [2]
    monkeypatch.setattr(runner, "measure", measure)
    return ratios.append


def pasted(printed):
    exec(printed.split("To switch:\n\n")[1].split("\n\n")[0], names := {})
    return names


def test_an_onnx_folder_on_the_users_texts(cli, speedup):
    Path("model/onnx").mkdir(parents=True)
    onnx.save(export("BERT", "eager", dynamo=False), "model/onnx/model.onnx")
    Path("texts.txt").write_text("a the is a\r\n\r\nthe\r\n", encoding="utf-16")
    error = cli("compare", "model", "--texts", "texts.txt", status=2).err
    assert "no tokenizer.json" in error and "input_ids" not in error
    Path("zero.txt").write_text("a\nthe\0", encoding="utf-16")
    assert "line 2 has a zero character" in cli("compare", "model", "--texts", "zero.txt", status=2).err
    tokenizer().save("model/tokenizer.json")
    result = cli("compare", "model", "--texts", "texts.txt")
    assert "2 of your texts (38% padding)" in result.out and "round 1 of 5" in result.err
    assert "peak memory" in result.out and "Nothing stayed with the host" in result.out
    assert difference_in(result.out) < 1e-5
    assert headwise.status(pasted(result.out)["session"]).unpadded
    speedup(1.01)
    printed = cli("compare", "model/onnx/model.onnx").out
    assert "nothing to gain" in printed and "To switch" not in printed


def test_what_stays_with_the_host_is_said(cli):
    model = encoder()
    model.graph.output.add(name=next(node for node in model.graph.node if node.op_type == "Softmax").output[0])
    onnx.save(model, "a.onnx")
    printed = cli("compare", "a.onnx").out
    assert re.search("Stayed with the host: .* weights are used elsewhere", printed) and "nothing to gain" in printed


@pytest.mark.parametrize(
    "kind", ["BertModel", "BertForSequenceClassification", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_a_folder_of_transformers(kind, cli, speedup):
    model_class = getattr(transformers, kind)
    sizes = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0} if "T5" in kind else {}
    model_class(model_class.config_class(**SMALL, **sizes)).save_pretrained("model")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="[PAD]", model_max_length=100)
    fast.save_pretrained("model")
    printed = cli("compare", "model", "--rounds", 1).out
    assert difference_in(printed) < 1e-4
    assert "Nothing stayed with the host" in printed
    assert ("reads 68 tokens" in printed) == ("Bert" not in kind)
    found = headwise.status(pasted(printed)["model"])
    assert (found.served or found.unpadded, found.unpadded) == (True, "Bert" in kind)


def test_a_model_whose_attention_is_not_served_still_skips_its_padding(cli, speedup):
    transformers.MPNetModel(transformers.MPNetConfig(**SMALL)).save_pretrained("model")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="[PAD]")
    fast.save_pretrained("model")
    printed = cli("compare", "model", "--rounds", 1).out
    assert "Stayed with the host: attention" in printed
    assert headwise.status(pasted(printed)["model"]).unpadded


def test_results_that_differ_give_no_lines_to_paste(cli, monkeypatch):
    onnx.save(encoder(), "a.onnx")
    monkeypatch.setattr("headwise.onnxruntime._node.times", lambda *_: 9.0)
    result = cli("compare", "a.onnx", status=1)
    assert "do not switch" in result.err and "To switch" not in result.out


def test_bad_input_names_its_cause(cli):
    for name in ("bad.onnx", "bad.gguf", "weights.bin", "empty.txt"):
        Path(name).write_text(" \n")
    Path("empty").mkdir()
    for arguments, cause in {
        ("absent.onnx",): "no file or folder",
        ("./absent/model",): "no file or folder",
        ("llama3.2:1b",): "ollama show --modelfile llama3.2:1b",
        ("bad.onnx",): "not an ONNX model",
        ("bad.gguf",): "not a GGUF model",
        ("weights.bin",): "not an .onnx or .gguf",
        ("empty",): "holds no",
        (".",): "several models",
        ("bad.onnx", "--texts", "empty.txt"): "has no text",
    }.items():
        assert cause in cli("compare", *arguments, status=2).err


def test_the_samples_have_the_padding_that_they_claim():
    lengths = mixed_lengths(32, 8, 256, 0.23)
    assert (lengths.min(), lengths.max(), round(lengths.mean() / 256, 2)) == (8, 256, 0.23)
    words = [len(text.split()) for text in read_texts(None).lines]
    assert sum(words) / max(words) / len(words) == pytest.approx(0.5, abs=0.02)
