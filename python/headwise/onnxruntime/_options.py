"""Reading and copying a caller's SessionOptions, which stay as they are.

ONNX Runtime offers no copy of them and no list of what they hold, so both are had by a detour.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state

from ._graph import producer

CPU_PROVIDER = "CPUExecutionProvider"
# Bound now, since a program may put our class in its place.
_StockSession = onnxruntime.InferenceSession


def _model_that_gives(name: str, numbers: np.ndarray) -> bytes:
    tensor = numpy_helper.from_array(numbers, name)
    output = helper.make_tensor_value_info(f"{name} given", tensor.data_type, None)
    graph = helper.make_graph([helper.make_node("Identity", [name], [output.name])], "probe", [], [output], [tensor])
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )


def copy_of(options: Any) -> Any:
    """All but the providers and the custom operators, which a session's own copy of its options lacks."""
    if options is None:
        return onnxruntime.SessionOptions()
    # It is never initialized, so it applies no option to its model. Only a profile's file is begun so early.
    session = _pybind_state.InferenceSession(options, _model_that_gives("probe", np.zeros(1)), False, False)
    if profile := session.end_profiling():
        Path(profile).unlink(missing_ok=True)
    return session.session_options


def entry(options: Any, key: str) -> str:
    """Empty if it is not set."""
    try:
        return "" if options is None else str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


class SuppliedWeights:
    """The numbers that options give in the place of a model's own.

    Options refuse a name that they have already, so adding each name to a spare copy tells which they have.
    """

    def __init__(self, options: Any) -> None:
        self._options = options
        self._spare = copy_of(options)
        self._filler = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        self._known: dict[tuple[str, str], bool] = {}

    def _refuses(self, method: str, name: str, *arguments: Any) -> bool:
        if (method, name) not in self._known:
            self._known[method, name] = False
            try:
                if hasattr(self._spare, method):
                    getattr(self._spare, method)(*arguments)
            except RuntimeError:
                self._known[method, name] = True
        return self._known[method, name]

    def has_external(self, name: str, location: str) -> bool:
        """Whether an external tensor, or its whole file, is given in memory."""
        return self._refuses("add_external_initializers", name, [name], [self._filler]) or self._refuses(
            "add_external_initializers_from_files_in_memory", location, [location], [b"\0"], [1]
        )

    def _read(self, name: str, own: ir.TensorProtocol) -> ir.TensorProtocol:
        options = copy_of(self._options)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = False
        blank = np.zeros(own.shape.numpy(), own.dtype.numpy())
        (numbers,) = _StockSession(_model_that_gives(name, blank), options, [CPU_PROVIDER]).run(None, {})
        if (numbers.shape, numbers.dtype) != (blank.shape, blank.dtype):
            raise ValueError(f"the options give {name} another shape or type than the model does")
        return ir.tensor(numbers, name=name)

    @contextmanager
    def in_place(self, model: ir.Model) -> Iterator[None]:
        """While a model is rewritten, its initializers hold what `add_initializer` has given.

        Those that the new nodes use go on holding it, since ONNX Runtime folds constants before it looks at the
        options. The rest are never read, and stay shared among sessions.
        """
        replaced = []
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            name, own = str(value.name), value.const_value
            if own is not None and self._refuses("add_initializer", name, name, self._filler):
                read = partial(self._read, name, own)
                value.const_value = ir.LazyTensor(read, own.dtype, ir.Shape(own.shape.numpy()), cache=True, name=name)
                replaced.append((value, own, _users(value)))
        yield
        for value, own, earlier_users in replaced:
            if _users(value) <= earlier_users:
                value.const_value = own


def _users(value: ir.Value) -> set[ir.Node]:
    """Also through Identity, by which exporters give one tensor several names."""
    users = set(value.consumers())
    return users.union(*(_users(node.outputs[0]) for node in users if producer(node.outputs[0], "Identity")))
