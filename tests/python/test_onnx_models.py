"""Whole ONNX models: exports, files, sessions and the command."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_exports import MODELS, export, feeds
from onnx_support import Graph, assert_same, rewritten, run, shapes_in

import headwise
import headwise.onnxruntime

#: The newer exporter takes ten seconds for a model, so `make test` gives it these two, and `make test-models` the rest.
QUICK = {("ModernBERT", "sdpa", True, 18), ("Llama", "eager", True, 18)}
EXPORTS = [
    pytest.param(*choice, marks=[pytest.mark.pretrained] if choice[2] and choice not in QUICK else [])
    for name in MODELS
    for choice in [(name, kind, dynamo, 18) for kind in ("eager", "sdpa") for dynamo in (False, True)]
    # At 23 attention is one operator. ONNX Runtime cannot run the rotary operator that the exporter then writes.
    + [(name, "sdpa", True, 23)] * (name not in ("ModernBERT", "Llama"))
]


@pytest.mark.parametrize(("name", "implementation", "dynamo", "opset"), EXPORTS)
def test_an_export_agrees_on_padded_batches(name, implementation, dynamo, opset):
    model = export(name, implementation, dynamo, opset)
    fast, report = rewritten(model)
    blocks = MODELS[name][-1]
    assert (report.rewritten, report.left) == (blocks, {})
    assert (fast.graph.input, fast.graph.output) == (model.graph.input, model.graph.output)
    for batch, length in ((2, 16), (3, 53)):
        given = feeds(name, batch, length)
        assert_same(model, fast, given, blocks, tolerance=2e-4)
    if name != "T5":  # Its position bias is queries × keys.
        shapes = shapes_in(fast, given)
        assert not {(53, 53), (36, 53), (26, 26)} & {shape[-2:] for shape in shapes}
        assert name != "Llama" or (3, 4, 53, 8) not in shapes, "its keys are repeated"


@pytest.mark.pretrained
@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_the_published_minilm(file, cli):
    from huggingface_hub import hf_hub_download

    printed = cli("onnx", hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), "-o", "fast.onnx").out
    assert "Rewrote 6 of 6" in printed
    assert float(printed.split("differ by " if file == "model" else "at most ")[1][:7]) < 1e-5


@pytest.fixture(scope="module")
def encoder():
    model = export("cross-encoder", "eager", dynamo=False)
    onnx.helper.set_model_props(model, {"pooling": "first"})
    model.doc_string, model.model_version = "A reranker", 3
    return model


def saved(model, path, **settings):
    path.parent.mkdir(exist_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, **settings)
    return path


@pytest.mark.parametrize("is_external", [False, True])
def test_every_way_in_gives_the_same_model(encoder, is_external, tmp_path, calls):
    path = saved(encoder, tmp_path / "modèle/a.onnx", save_as_external_data=is_external, location="weights")
    given, before = feeds("cross-encoder", 3, 9), encoder.SerializeToString()
    options = onnxruntime.SessionOptions()
    sessions = [headwise.onnxruntime.InferenceSession(source, options) for source in (path, str(path))]
    for source in (path, encoder, before):
        converted = headwise.onnxruntime.convert(source)
        sessions.append(headwise.onnxruntime.InferenceSession(converted.SerializeToString()))
    for session in sessions:
        np.testing.assert_allclose(session.run(None, given)[0], run(encoder, given)[0], atol=1e-5)
        about = session.get_modelmeta()
        assert (about.custom_metadata_map, about.description, about.version) == ({"pooling": "first"}, "A reranker", 3)
    assert calls() == (5, 0, 0)
    assert encoder.SerializeToString() == before


def test_large_weights_are_kept_in_a_file_for_as_long_as_the_session(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.onnxruntime._session._MOST_BYTES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    session, given = headwise.onnxruntime.InferenceSession(encoder), feeds("cross-encoder", 3, 9)
    session.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, given)[0], run(encoder, given)[0], atol=1e-5)
    assert list(tmp_path.glob("*/model.onnx.data"))
    del session
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("fresh_warnings")
def test_what_stays_with_onnx_runtime_is_said(encoder, tmp_path, calls):
    g = Graph()
    x = g.input("x", np.ones((2, 2)))
    weights = g.Softmax(g.MatMul(x, x))
    with pytest.warns(headwise.FallbackWarning, match="weights are used elsewhere"):
        headwise.onnxruntime.convert(g.model(g.MatMul(weights, x), weights))
    with pytest.warns(headwise.FallbackWarning, match="no attention"):
        headwise.onnxruntime.convert(Graph().model())
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(encoder.SerializeToString(), options)
    with pytest.warns(headwise.FallbackWarning, match="ORT format"):
        session = headwise.onnxruntime.InferenceSession(tmp_path / "model.ort")
    session.run(None, feeds("cross-encoder", 2, 9))
    assert calls() == (0, 0, 0)


def test_the_command_checks_its_result_and_moves_external_weights_beside_it(encoder, cli, tmp_path):
    source = saved(encoder, tmp_path / "in/a.onnx", save_as_external_data=True, location="weights")
    printed = cli("onnx", source, "-o", "fast.onnx").out
    assert "Rewrote 1 of 1 attention blocks." in printed
    assert printed.count("peak memory") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fast.onnx", "fast.onnx.data", "in"]
    (tmp_path / "in/weights").rename("moved")
    assert_same(encoder, onnx.load("fast.onnx"), feeds("cross-encoder", 3, 9), calls=1)
    assert "1 ran on Headwise already" in cli("onnx", "fast.onnx", "-o", "again.onnx", "--no-check").out
    assert "keeps weights in" in cli("onnx", source, "-o", "other.onnx", status=2).err


def test_the_command_never_overwrites_its_input(encoder, cli, tmp_path):
    source = saved(encoder, tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data")
    Path("link.onnx").symlink_to(source)
    for output in ("a.onnx", "link.onnx", "b.onnx.data", "b.onnx"):
        assert "also an input" in cli("onnx", source, "-o", output, status=2).err


def test_a_result_that_differs_is_not_written(encoder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.onnxruntime._node.times", lambda *_: 9.0)
    Path("fast.onnx").write_text("earlier")
    assert "not written" in cli("onnx", saved(encoder, tmp_path / "a.onnx"), "-o", "fast.onnx", status=1).err
    assert {path.name for path in tmp_path.iterdir()} == {"a.onnx", "fast.onnx"}
    assert Path("fast.onnx").read_text() == "earlier"


def test_bad_files_name_their_cause(encoder, cli, tmp_path):
    whole = encoder.SerializeToString()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n"):
        Path("bad.onnx").write_bytes(content)
        assert "bad.onnx is not an ONNX model" in cli("onnx", "bad.onnx", "-o", "fast.onnx", status=2).err
    source = saved(encoder, tmp_path / "a.onnx")
    assert "not an .npz" in cli("onnx", source, "-o", "fast.onnx", "--inputs", "bad.onnx", status=2).err
    np.savez("wrong", tokens=np.ones(3))
    assert "--no-check" in cli("onnx", source, "-o", "fast.onnx", "--inputs", "wrong.npz", status=2).err
    assert not Path("fast.onnx").exists()
