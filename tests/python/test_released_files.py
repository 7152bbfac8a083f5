"""What a release wrote must open in every later one. write.py in each folder says how its files were made."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from networks import graph_of
from packaging.version import Version
from support import run_script

import headwise
import headwise.torch
import headwise.transformers

ROOT = Path(__file__).parents[2]
FILES = ROOT / "tests/data/0.1.0"
VALUES = {name: torch.from_numpy(array) for name, array in np.load(FILES / "values.npz").items()}
X = VALUES["x"]


def assert_as_released(name, result):
    torch.testing.assert_close(torch.as_tensor(result), VALUES[name])


def test_a_pickled_layer():
    layer = pickle.loads((FILES / "layer.pickle").read_bytes())
    assert_as_released("layer", layer(X.numpy(), causal=True))
    assert b"headwise._layer" in pickle.dumps(layer)


def test_the_names_that_a_stored_object_can_hold():
    """The file also names six functions and a warning that no layer, model or cache refers to."""

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            is_kept = module in ("headwise._attention", "headwise._layer", "headwise._model")
            return super().find_class(module, name) if is_kept else None

    with (FILES / "names.pickle").open("rb") as file:
        found = {name: value for name, value in Reader(file).load().items() if value is not None}
    kept = ("KVCache", "Model", "MultiHeadAttention", "attention", "attention_weights")
    assert found == {name: getattr(headwise, name) for name in kept}


@torch.no_grad()
def test_pickled_objects():
    saved = pickle.loads((ROOT / "tests/data/0.2.0/objects.pickle").read_bytes())
    x, layer, (traced, output), (profile, text) = (saved[name] for name in ("x", "layer", "traced", "profile"))
    for stored in saved["quantized"]:
        assert np.array_equal(stored.dequantize(), headwise.quantize(x, stored.kind).dequantize())
    torch.testing.assert_close(traced(x), output)
    assert torch.equal(saved["function"](x, x, x), headwise.attention(x, x, x, causal=True))
    _, weights = layer(*[x[..., :4]] * 3, average_attn_weights=False)
    for captured in (saved["capture"], pickle.loads(pickle.dumps(saved["capture"]))):
        np.testing.assert_allclose(captured.weights(0), weights[0], atol=1e-6)
        np.testing.assert_allclose(captured.stats().grid("entropy"), saved["stats"].grid("entropy"), atol=1e-6)
    assert saved["effects"].grid("effect").shape == (1, 2)
    assert str(profile).split()[:3] == text.split()[:3]
    assert (saved["step"].epoch, saved["step"].loss) == (1, pytest.approx(np.log(3)))


def test_a_converted_model(calls):
    with torch.no_grad():
        assert_as_released("converted", torch.load(FILES / "converted.pt", weights_only=False)(X))
    assert calls() == (1, 0, 0)


@pytest.mark.parametrize("kind", [None, "q8_0"])
@torch.no_grad()
def test_a_pickled_cache_for_transformers(kind):
    saved = pickle.loads((ROOT / "tests/data/0.2.0/caches.pickle").read_bytes())
    cache, states = saved["caches"][kind], saved["states"]
    assert (type(cache), cache.kind, cache.get_seq_length(0)) == (headwise.transformers.Cache, kind, 6)
    expected = states if kind is None else headwise.quantize(states, kind).data
    for layer, kept in zip(cache.layers, (3, 7), strict=True):
        layer.update(*states[..., 6:, :])
        assert torch.equal(torch.stack([layer.keys, layer.values]), expected[..., -kept:, :])


needs_their_writer = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="transformers cannot open a later release's pickles"
)


@needs_their_writer
@pytest.mark.parametrize("name", ["unpadded_encoder", "unpadded_classifier", "unpadded_decoder", "switched"])
@torch.no_grad()
def test_a_pickled_transformers_model(name):
    saved = torch.load(ROOT / f"tests/data/0.2.0/{name}.pt", weights_only=False)
    for model in (saved["model"], pickle.loads(pickle.dumps(saved["model"]))):
        torch.testing.assert_close(model(**saved["inputs"])[0], saved["output"])
        found = headwise.status(model)
        assert (found.served, found.unpadded) == (True, name != "switched")
        if name != "switched":
            seen, layers = [], next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
            part = next(x for x in layers.modules() if isinstance(x, torch.nn.Linear))
            with part.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0].shape[:2])):
                model(**saved["inputs"])
            # Of 11 real tokens. BERT's pooler also reads the padding that starts a row.
            assert found.unpadded_by == "packing" and seen == [(1, 11 if name == "unpadded_decoder" else 12)]


@needs_their_writer
def test_pickles_for_transformers_import_what_they_need():
    """Each file meets a process that has nothing of the adapter. Forking saves importing the hosts each time."""
    printed = run_script(f"""
        import os, pickle, sys, torch
        from transformers import BertModel, LlamaModel
        folder = pathlib.Path({str(ROOT / "tests/data/0.2.0")!r})
        for file in [folder / "caches.pickle", *folder.glob("*.pt")]:
            if os.fork():
                os.wait()
                continue
            assert "headwise" not in sys.modules
            if file.suffix == ".pt":
                saved = torch.load(file, weights_only=False)
                torch.testing.assert_close(saved["model"](**saved["inputs"])[0], saved["output"])
            else:
                assert pickle.loads(file.read_bytes())["caches"]["q8_0"].get_seq_length(0) == 6
            print("opened", flush=True)
            os._exit(0)
    """)
    assert printed.split() == ["opened"] * 5


def test_a_keras_file(calls):
    model = headwise.keras.keras.saving.load_model(FILES / "model.keras")
    calls()
    assert_as_released("keras", model(X))
    assert calls() == (1, 0, 0)


def test_an_exported_program(calls):
    program = torch.export.load(FILES / "program.pt2").module()
    output = program(X)
    assert_as_released("program", output)
    assert_as_released("sinks_gradient", torch.autograd.grad(output.sum(), program.sinks)[0])
    assert calls() == (1, 1, 0)


def test_a_model_file(tmp_path):
    model = headwise.Model.load(FILES / "model.safetensors")
    assert_as_released("model", model.predict({"x": X.numpy(), "target": X.numpy()}))
    assert graph_of(model) == graph_of(headwise.Model(model.source))
    assert {node["block"] for node in graph_of(model)["nodes"]} == {None, 0, 1}
    model.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FILES / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("attention", "bool want_lse, bool want_statistics"),
        (
            "attention_backward",
            "Tensor output, Tensor statistics, Tensor output_gradient, Tensor? lse_gradient, bool[] wanted",
        ),
    ],
)
def test_a_schema_grows_only_at_its_end_and_with_defaults(name, own):
    released = (
        "Tensor q, Tensor k, Tensor? v, Tensor? rows, Tensor? mask, Tensor? bias, Tensor? offsets, "
        "Tensor? key_lengths, Tensor? segments, Tensor? alibi, Tensor? sinks, Tensor? seed, bool causal, SymInt? left, "
        f"SymInt? right, SymInt? offset, float? scale, float? softcap, float dropout, {own}"
    )
    schema = getattr(torch.ops.headwise, name).default._schema
    assert str(schema).startswith(f"headwise::{name}({released}")
    assert all(argument.has_default_value() for argument in schema.arguments[released.count(",") + 1 :])
