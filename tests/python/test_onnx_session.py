"""Our session opens whatever the stock one opens, and leaves the caller's things as they were."""

import inspect
import os
import shutil
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_support import TOKENS, Graph, encoder, in_hub_cache, options, overview, rewritten, run, saved
from support import run_script

import headwise
from headwise.onnxruntime import InferenceSession, _compat, _prepare, convert, disable, enable, library_path

FOLDER = "session.model_external_initializers_file_folder_path"
CPU = ["CPUExecutionProvider"]
pytestmark = pytest.mark.usefixtures("fresh_warnings")


def assert_as_stock(source, own=None, calls=1, feeds=TOKENS, **arguments):
    """Ours opens first, so the stock one would meet any change to the options."""
    sessions = [kind(source, own, **arguments) for kind in (InferenceSession, onnxruntime.InferenceSession)]
    before = headwise.call_counts()["forward"]
    ours, theirs = (session.run(None, feeds)[0] for session in sessions)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert headwise.call_counts()["forward"] - before == calls
    seen = [(overview(s), s._model_path, s._model_bytes, s.get_modelmeta().custom_metadata_map) for s in sessions]
    assert seen[0] == seen[1]
    return sessions[0]


def assert_falls_back(reason, source, own=None, **choices):
    with pytest.warns(headwise.FallbackWarning, match=reason):
        return assert_as_stock(source, own, calls=0, **choices)


@pytest.mark.parametrize("width", [32, 160])
@pytest.mark.parametrize("location", [None, "weights", "deep/weights"])
def test_every_way_in_gives_the_same_model(width, location, tmp_path, monkeypatch, calls):
    (tmp_path / "modèle/deep").mkdir(parents=True)
    model = encoder(width=width)
    path, before = saved(model, tmp_path / "modèle/a.onnx", location), model.SerializeToString()
    own = options()
    own.add_session_config_entry(FOLDER, str(path.parent))
    for source, given in ((path, None), (str(path), own), (path.read_bytes(), own)):
        assert_as_stock(source, given)
    monkeypatch.chdir(path.parent)
    for source in (path.name, path.read_bytes()):
        assert_as_stock(source)
    calls()
    for source in (model, *(convert(source).SerializeToString() for source in (path, model, before))):
        np.testing.assert_allclose(InferenceSession(source).run(None, TOKENS)[0], run(model, TOKENS)[0], atol=2e-5)
    assert calls() == (4, 0, 0)
    assert model.SerializeToString() == before


def test_linked_weights_open(tmp_path):
    model = encoder()
    path = in_hub_cache(model, tmp_path / "hub")
    assert_as_stock(path)
    np.testing.assert_allclose(run(convert(path), TOKENS)[0], run(model, TOKENS)[0], atol=2e-5)
    plain = saved(model, tmp_path / "plain/a.onnx", "weights")
    os.link(tmp_path / "plain/weights", tmp_path / "backup")
    (tmp_path / "link").symlink_to(plain.parent)
    assert_as_stock(tmp_path / "link/a.onnx")


@pytest.mark.parametrize("location", ["../weights", "{}/weights"])
def test_weights_outside_the_models_folder_are_not_read(location, tmp_path):
    model = onnx.load(saved(encoder(), tmp_path / "a.onnx", "weights"), load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = location.format(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=r"outside its folder|absolute path"):
        convert(tmp_path / "in/a.onnx")


def test_options_serve_other_models_and_sessions_afterwards(tmp_path):
    own = options()
    own.enable_mem_pattern, own.logid = False, "mine"
    own.add_free_dimension_override_by_name("batch", 2)
    paths = [saved(encoder(seed), tmp_path / f"{seed}/a.onnx", "weights") for seed in (0, 1)]
    for source in (*paths, encoder(2, width=160).SerializeToString()):
        reported = assert_as_stock(source, own).get_session_options()
        assert (reported.enable_mem_pattern, reported.logid, reported.intra_op_num_threads) == (False, "mine", 2)
        assert_as_stock(paths[0], reported)
    with pytest.raises(Exception, match=r"ai\.headwise"):
        onnxruntime.InferenceSession(rewritten(encoder())[0].SerializeToString(), own)
    own.register_custom_ops_library(library_path())
    assert_as_stock(paths[0], own)


def test_a_profile_is_one_file(tmp_path):
    own = options()
    own.enable_profiling, own.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(encoder().SerializeToString(), own)
    session.run(None, TOKENS)
    profile = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [profile]
    assert "headwise_Attention" in profile.read_text()


def with_weights(model, **changes):
    for tensor in model.graph.initializer:
        if tensor.name in changes:
            tensor.CopyFrom(numpy_helper.from_array(changes[tensor.name], tensor.name))
    return model


@pytest.mark.parametrize("name", ["wq", "mask", "scale"])
def test_an_initializer_on_the_options_takes_the_place_of_the_models(name, calls):
    model = encoder(width=160)
    shape = next(tensor.dims for tensor in model.graph.initializer if tensor.name == name)
    numbers, own = np.random.default_rng(1).standard_normal(shape, np.float32) / 9, options()
    own.add_initializer(name, value := onnxruntime.OrtValue.ortvalue_from_numpy(numbers))
    ours = InferenceSession(model.SerializeToString(), own).run(None, TOKENS)[0]
    np.testing.assert_allclose(ours, run(with_weights(model, **{name: value.numpy()}), TOKENS)[0], atol=2e-5)
    assert calls() == (1, 0, 0)


def test_initializers_on_the_options_reach_a_fused_operator():
    g, random, own = Graph(), np.random.default_rng(0), options()
    x = g.input("x", random.standard_normal((2, 5, 8)))
    output = g.Attention(x, "weights", g.Identity("offsets"), num_heads=2, domain="com.microsoft")
    model = g.model(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [2, 5, 8]))
    values = []
    for name, shape in (("weights", (8, 24)), ("offsets", (24,))):
        model.graph.initializer.append(numpy_helper.from_array(np.zeros(shape, np.float32), name))
        values.append(onnxruntime.OrtValue.ortvalue_from_numpy(random.standard_normal(shape, np.float32) / 3))
        own.add_initializer(name, values[-1])
    assert assert_as_stock(model.SerializeToString(), own, feeds=g.feeds).run(None, g.feeds)[0].any()


@pytest.mark.parametrize("has_file", [False, True])
@pytest.mark.parametrize("way", ["tensors", "file"])
def test_external_weights_may_come_from_the_options(way, has_file, tmp_path):
    other = with_weights(encoder(1), mask=np.tril(np.full((40, 40), -1e9, np.float32), -1))
    path, own = saved(encoder(), tmp_path / "a/a.onnx", "weights"), options()
    if way == "tensors":
        tensors = [tensor for tensor in other.graph.initializer if tensor.name not in ("scale", "parts")]
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(numpy_helper.to_array(tensor)) for tensor in tensors]
        own.add_external_initializers([tensor.name for tensor in tensors], values)
    elif hasattr(own, "add_external_initializers_from_files_in_memory"):
        contents = saved(other, tmp_path / "b/a.onnx", "weights").with_name("weights").read_bytes()
        own.add_external_initializers_from_files_in_memory(["weights"], [contents], [len(contents)])
    else:
        pytest.skip("this ONNX Runtime takes no files from memory")
    if not has_file:
        path.with_name("weights").unlink()
    np.testing.assert_allclose(assert_as_stock(path, own).run(None, TOKENS)[0], run(other, TOKENS)[0], atol=2e-5)


def test_a_session_writes_no_file_and_keeps_no_hold_on_the_models(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    model = encoder(table_rows=1_100_000)
    path = saved(model, tmp_path / "a.onnx")
    assert path.stat().st_size > 128 << 20
    session = InferenceSession(path, options())
    assert not list((tmp_path / "temporary").iterdir())
    path.write_bytes(b"")
    np.testing.assert_allclose(session.run(None, TOKENS)[0], run(encoder(), TOKENS)[0], atol=2e-5)


def test_a_file_is_rewritten_once_unless_it_or_its_weights_change(tmp_path, monkeypatch):
    rewrites, rewrite = [], _prepare.rewrite
    monkeypatch.setattr(_prepare, "rewrite", lambda *given, **rest: rewrites.append(1) or rewrite(*given, **rest))
    monkeypatch.setattr(_prepare, "_SETTLING_SECONDS", -1)
    path, own = saved(encoder(width=160), tmp_path / "a.onnx"), options()
    own.add_initializer("scale", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([0.1])))
    for given, count in ((own, 1), (None, 2), (options(), 2), (own, 3)):
        expected = with_weights(encoder(width=160), **({"scale": value.numpy()} if given is own else {}))
        np.testing.assert_allclose(InferenceSession(path, given).run(None, TOKENS), run(expected, TOKENS), atol=2e-5)
        assert len(rewrites) == count
    assert_as_stock(saved(with_weights(encoder(1, width=160), scale=np.float32([0.2])), path))
    assert len(rewrites) == 4


def test_a_session_opens_where_no_file_can_be_made(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    assert_as_stock(encoder(width=160).SerializeToString())


def test_providers_decide_each_time_that_they_are_set(monkeypatch, calls):
    source, own = encoder().SerializeToString(), options()
    own.add_provider_for_devices([device for device in onnxruntime.get_ep_devices() if device.ep_name in CPU], {})
    assert_as_stock(source, own)
    session = assert_as_stock(source)
    # Azure's is the only other provider of a CPU build, so it plays the GPU's.
    monkeypatch.setattr("headwise.onnxruntime._session._CPU_PROVIDERS", CPU)
    assert_falls_back("providers are set on its options", source, own)
    with pytest.warns(headwise.FallbackWarning, match="runs on Azure"):
        session.set_providers(["AzureExecutionProvider", *CPU])
    calls()
    session.run(None, TOKENS)
    assert calls() == (0, 0, 0)
    session.set_providers(CPU)
    session.run(None, TOKENS)
    assert calls() == (1, 0, 0)


def test_a_model_that_the_session_saves_opens_without_headwise(tmp_path):
    own = options()
    own.optimized_model_filepath = str(tmp_path / "model.ort")
    with pytest.warns(headwise.FallbackWarning, match="saves its model"):
        InferenceSession(encoder().SerializeToString(), own)
    assert_falls_back("ORT format", tmp_path / "model.ort")


def test_a_model_that_has_our_operators_opens_where_it_cannot_be_rewritten(tmp_path, calls):
    own = options()
    own.optimized_model_filepath = str(tmp_path / "model.ort")
    for source, given in ((convert(encoder()).SerializeToString(), own), (tmp_path / "model.ort", None)):
        ours = InferenceSession(source, given).run(None, TOKENS)[0]
        np.testing.assert_allclose(ours, run(encoder(), TOKENS)[0], atol=2e-5)
    assert calls() == (2, 0, 0)


def test_custom_operators_on_the_options_are_kept(monkeypatch):
    model, own = encoder(), options()
    # The private domain of our own library stands for a user's.
    output = model.graph.output[0].name
    model.graph.initializer.append(numpy_helper.from_array(np.int64(0), "number"))
    model.graph.node.append(helper.make_node("Compare", [output, output, "number"], ["y"], domain="ai.headwise.check"))
    model.graph.output[0].name = "y"
    model.opset_import.append(helper.make_opsetid("ai.headwise.check", 1))
    own.register_custom_ops_library(library_path())
    assert_as_stock(model.SerializeToString(), own)
    monkeypatch.setattr("headwise.onnxruntime._prepare._custom_domain", lambda _: "mine")
    assert_falls_back("must register", encoder().SerializeToString(), options())


def with_map(model):
    output = model.graph.output[0].name
    model.graph.node.append(helper.make_node("ReduceMean", [output, "axis"], ["means"], keepdims=0))
    model.graph.node.append(
        helper.make_node("ZipMap", ["means"], ["z"], domain="ai.onnx.ml", classlabels_int64s=range(32))
    )
    model.graph.initializer.append(numpy_helper.from_array(np.int64([1]), "axis"))
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])))
    model.graph.output.append(helper.make_value_info("z", maps))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))


def sparse(model):
    model.graph.initializer.remove(next(tensor for tensor in model.graph.initializer if tensor.name == "wq"))
    parts = numpy_helper.from_array(np.ones(3, np.float32), "wq"), numpy_helper.from_array(np.arange(3))
    return helper.make_sparse_tensor(*parts, [32, 32])


@pytest.mark.parametrize(
    "change",
    [
        with_map,
        lambda model: model.graph.sparse_initializer.append(sparse(model)),
        lambda model: model.graph.node.insert(0, helper.make_node("Constant", [], ["wq"], sparse_value=sparse(model))),
    ],
)
def test_a_valid_model_that_cannot_be_read_is_handed_on(change, monkeypatch):
    change(model := encoder())
    assert_falls_back("cannot read", model.SerializeToString())
    monkeypatch.setattr("headwise._engine.fallback._reported", set())
    with pytest.warns(headwise.FallbackWarning, match="cannot read"):
        assert convert(model) == model


@pytest.mark.parametrize("error", [KeyError, MemoryError, None])
def test_any_failure_gives_the_stock_session(error, tmp_path, monkeypatch):
    def fail(*_):
        if error:
            raise error
        return np.int64(1)  # A scale of the wrong type, which only ONNX Runtime finds.

    monkeypatch.setattr("headwise.onnxruntime._node.times", fail)
    path = saved(encoder(), tmp_path / "a.onnx", "weights")
    assert_falls_back("could not be rewritten", path, options())
    monkeypatch.setenv("HEADWISE_STRICT", "1")
    with pytest.raises(RuntimeError, match="HEADWISE_STRICT"):
        InferenceSession(path)


def test_what_stays_with_onnx_runtime_is_said():
    g = Graph()
    x = g.input("x", np.ones((2, 2)))
    weights = g.Softmax(g.MatMul(x, x))
    model = g.model(g.MatMul(weights, x), weights)
    assert_falls_back("weights are used elsewhere", model.SerializeToString(), feeds=g.feeds)
    with pytest.warns(headwise.FallbackWarning, match="no attention"):
        convert(Graph().model())


def test_what_the_stock_session_refuses_gives_its_error(tmp_path):
    without_weights = saved(encoder(), tmp_path / "a.onnx", "weights")
    (tmp_path / "weights").unlink()
    for source in (b"not a model", tmp_path / "absent.onnx", without_weights, 3):
        errors = []
        for kind in (InferenceSession, onnxruntime.InferenceSession):
            with pytest.raises(Exception, match=r"ONNXRuntimeError|Unable to load") as caught:
                kind(source)
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]


def test_the_switch_reaches_a_class_that_was_imported_before_it(calls, monkeypatch):
    imported, source = onnxruntime.InferenceSession, encoder().SerializeToString()
    derived, g = type("Derived", (imported,), {}), Graph()
    without_attention = g.model(g.Relu(g.input("x", np.ones(2)))).SerializeToString()
    with_map(unreadable := encoder())
    enable(unpad=True)
    try:
        with pytest.warns(headwise.FallbackWarning, match="keeps its padding"):
            imported(source)
        enable()
        sessions = [imported(path_or_bytes=source), derived(source, options(), CPU), InferenceSession(source)]
        sessions[0].set_providers(CPU)
        imported(without_attention)
        monkeypatch.setenv("HEADWISE_STRICT", "1")
        with pytest.raises(RuntimeError, match="HEADWISE_STRICT"):
            imported(unreadable.SerializeToString())
    finally:
        disable()
    sessions[1].set_providers(CPU)
    calls()
    *ours, stock = (session.run(None, TOKENS)[0] for session in (*sessions, imported(source)))
    assert calls() == (3, 0, 0)
    np.testing.assert_allclose(ours, [stock] * 3, atol=2e-5)


@pytest.mark.parametrize("assumed", [_compat.opens_what_it_is_given, _compat.copies_options])
def test_a_changed_onnx_runtime_gives_the_stock_session(assumed, monkeypatch):
    assert assumed.holds()
    monkeypatch.setattr(assumed, "mismatch", "it behaves differently")
    assert_falls_back("has changed", encoder().SerializeToString(), options())


def test_an_onnx_runtime_that_passes_its_providers_by_keyword(monkeypatch):
    stock = onnxruntime.InferenceSession
    source = textwrap.dedent(inspect.getsource(stock.__init__)).replace("super().__init__(", "Session.__init__(self, ")
    source = source.replace(
        f"{_compat.OPEN}(providers, provider_options, ",
        f"{_compat.OPEN}(providers=providers, provider_options=provider_options, disabled_optimizers=",
    )
    exec(f"from __future__ import annotations\n{source}", names := dict(vars(inspect.getmodule(stock))))
    monkeypatch.setattr(stock, "__init__", names["__init__"])
    monkeypatch.setattr(_compat.opens_what_it_is_given, "mismatch", None)
    assert_falls_back("has changed", source := encoder().SerializeToString())
    assert "has changed" in headwise.status(stock(source)).with_host["attention"]


def test_sympy_is_imported_only_when_onnx_ir_needs_it():
    run_script("""
        import sys
        import headwise.onnxruntime
        import onnx_ir
        assert "sympy" not in sys.modules
        assert (onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 5}) == 6
        assert sys.modules["sympy"].__version__
    """)


def test_an_onnx_ir_that_keeps_a_class_of_sympys_gets_the_real_one(tmp_path):
    changed = shutil.copytree(Path(onnx_ir.__file__).parent, tmp_path / "onnx_ir")
    with (changed / "__init__.py").open("a") as file:
        file.write("import sympy\nMax = sympy.Max\n")
    run_script(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from headwise.onnxruntime import _compat, _graph
        import onnx_ir, sympy
        assert onnx_ir.Max is sympy.Max and _graph.ir is onnx_ir
        assert "sympy is imported too" in _compat.defers_sympy.unsupported_reason()
    """)


def test_enable_does_not_take_a_model_for_unpad():
    model = encoder().SerializeToString()
    for mistake in ("model.onnx", onnxruntime.InferenceSession(model)):
        with pytest.raises(TypeError, match="expected a bool"):
            enable(mistake)
    assert not headwise.status(onnxruntime.InferenceSession(model)).served
