"""The test cases that the onnx package holds, through our session against the stock one."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx_support import options, overview

import headwise
import headwise.onnxruntime


def _plain(given):
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic) else given


def node_case(case):
    """Its model and inputs."""
    return case.model.SerializeToString(), [_plain(given) for given in case.data_sets[0][0]]


def stored_case(path):
    """The small models come with inputs, and the light versions of real ones with none."""
    if files := sorted(Path(path).parent.glob("test_data_set_0/input_*.pb")):
        return path, [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = [[size.dim_value for size in x.type.tensor_type.shape.dim] for x in graph.input if x.name not in weights]
    return path, [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]


def _outcome(kind, model, inputs):
    onnxruntime.set_seed(0)
    try:
        session = kind(model, options())
        feeds = {value.name: given for value, given in zip(session.get_inputs(), inputs, strict=True)}
        return overview(session), session.run(None, feeds)
    except Exception as error:
        return error


def _assert_equal(ours, theirs, tolerance):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            _assert_equal(*pair, tolerance)
    elif isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
        tolerance = tolerance and max(tolerance, float(np.finfo(theirs.dtype).eps))  # Of float16, its last bit.
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_equal(ours, theirs)


def compare(model, inputs, published=None):
    """Asserts that the sessions agree, and says what happened.

    Where the stock session refuses, ours must refuse too, or give the outputs that are `published` with the case.
    """
    theirs, before = _outcome(onnxruntime.InferenceSession, model, inputs), headwise.call_counts()["forward"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = _outcome(headwise.onnxruntime.InferenceSession, model, inputs)
    failures = [str(warning.message) for warning in caught if "could not be rewritten" in str(warning.message)]
    is_rewritten = headwise.call_counts()["forward"] > before
    if isinstance(theirs, Exception):
        if isinstance(ours, Exception):
            return "refused by both"
        _assert_equal(ours[1], [_plain(output) for output in published], 2e-5)
        return "right, where the stock session refuses"
    assert not isinstance(ours, Exception), ours
    assert not failures
    assert ours[0] == theirs[0]
    _assert_equal(ours[1], theirs[1], 2e-5 if is_rewritten else 0)
    return "rewritten" if is_rewritten else "left as it is"
