"""Writing small ONNX graphs, and comparing them with what they are rewritten to."""

import copy
import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

import headwise
import headwise.onnxruntime
from headwise.onnxruntime._rewrite import rewrite

VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
LOWEST = float(np.finfo(np.float32).min)
#: The input of `encoder()`.
TOKENS = {"tokens": np.random.default_rng(0).integers(0, 8, (2, 40))}
onnxruntime.set_default_logger_severity(4)


class Graph:
    """`graph.Add(a, 2.0)` adds a node and gives the name of its output."""

    def __init__(self, opset=18, prefix="t"):
        self.opset, self._prefix = opset, prefix
        self.nodes, self.inputs, self.feeds = [], [], {}

    def input(self, name, array, sizes=None):
        array = np.asarray(array, np.float32 if np.asarray(array).dtype == np.float64 else None)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, array.shape if sizes is None else sizes))
        self.feeds[name] = array
        return name

    def _named(self, given):
        if given is None or isinstance(given, str):
            return given or ""
        return self.Constant(
            value=numpy_helper.from_array(np.asarray(given, np.float32 if type(given) is float else None))
        )

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **settings):
            inputs = [self._named(given) for given in inputs]
            names = [f"{self._prefix}{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(kind, inputs, names, **settings))
            return names[0] if outputs == 1 else names

        return add

    def unsqueeze(self, value, *axes):
        return self.Unsqueeze(value, axes) if self.opset >= 13 else self.Unsqueeze(value, axes=axes)

    def body(self, *outputs):
        infos = [
            x if isinstance(x, onnx.ValueInfoProto) else helper.make_tensor_value_info(x, 1, None) for x in outputs
        ]
        return helper.make_graph(self.nodes, self._prefix, self.inputs, infos)

    def model(self, *outputs):
        opsets = [helper.make_opsetid(*pair) for pair in (("", self.opset), ("com.microsoft", 1), ("ai.headwise", 1))]
        has_ours = any(node.domain == "ai.headwise" for node in self.nodes)
        return helper.make_model(self.body(*outputs), opset_imports=opsets[: 2 + has_ours], ir_version=10)


def options():
    made = onnxruntime.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = 2, 4
    made.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return made


def overview(session):
    """What libraries read of a session."""
    lists = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    return [[(value.name, value.type, value.shape) for value in values] for values in lists], session.get_providers()


def run(model, feeds):
    own = options()
    own.register_custom_ops_library(headwise.onnxruntime.library_path())
    session = onnxruntime.InferenceSession(model.SerializeToString(), own)
    return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})


def rewritten(model):
    loaded = ir.from_proto(model)
    report = rewrite(loaded)
    return ir.to_proto(loaded), report


def assert_same(model, fast, feeds, calls, tolerance=2e-5, oracle=run):
    before = headwise.call_counts()["forward"]
    for ours, theirs in zip(run(fast, feeds), oracle(model, feeds), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)
    assert headwise.call_counts()["forward"] - before == calls


def difference_in(printed):
    """Of the first row of a command's table."""
    return float(re.search(r"× +(\d\.\de\S+)", printed)[1])


def shapes_in(model, feeds):
    """Of every tensor that the main graph computes, as it runs."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return [output.shape for output in run(probe, feeds)]


def encoder(seed=0, width=32, table_rows=8):
    """One causal block with its projections, whose weights, scale and mask are initializers."""
    g, random = Graph(), np.random.default_rng(seed)
    parts = 40 if VERSION >= (1, 32) else 2  # Early releases cannot open a model with so many.
    weights = {name: random.standard_normal((width, width), np.float32) / width**0.5 for name in ("wq", "wk", "wv")}
    weights |= {"table": random.standard_normal((table_rows, width), np.float32), "scale": np.float32([0.3])}
    weights |= {"mask": np.triu(np.full((40, 40), -1e9, np.float32), 1), "parts": np.full(parts, 40 // parts)}
    x = g.Gather("table", g.input("tokens", TOKENS["tokens"], ["batch", 40]))
    scores = g.MatMul(g.MatMul(x, "wq"), g.Transpose(g.MatMul(x, "wk"), perm=[0, 2, 1]))
    output = g.MatMul(g.Softmax(g.Add(g.Mul(scores, "scale"), "mask")), g.MatMul(x, "wv"))
    # Shape inference must be able to read these sizes, though they take more than a few hundred bytes.
    model = g.model(g.Concat(*g.Split(g.Add(x, output), "parts", axis=1, outputs=parts), axis=1))
    model.graph.initializer.extend(numpy_helper.from_array(numbers, name) for name, numbers in weights.items())
    helper.set_model_props(model, {"pooling": "first"})
    return model


def saved(model, path, location=None):
    """With a `location`, the larger weights are external."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(copy.deepcopy(model), path, save_as_external_data=location is not None, location=location)
    return path


def in_hub_cache(model, folder):
    """As links into a folder of blobs, whose names say nothing."""
    path = saved(model, folder / "snapshots/main/onnx/model.onnx", "model.onnx_data")
    (folder / "blobs").mkdir()
    for index, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(folder / "blobs" / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    return path
