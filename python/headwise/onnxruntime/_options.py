"""Reading a caller's SessionOptions, which stay as they are.

ONNX Runtime offers no list of what they hold, so that is had by a detour.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ._compat import CPU_PROVIDER, StockSession, copy_of, model_that_gives
from ._graph import producer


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

    def has_any(self, names: Iterable[str]) -> bool:
        """Whether `add_initializer` has given any of these."""
        return any(self._refuses("add_initializer", name, name, self._filler) for name in names)

    def _read(self, name: str, own: ir.TensorProtocol) -> ir.TensorProtocol:
        options = copy_of(self._options)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = False
        blank = np.zeros(own.shape.numpy(), own.dtype.numpy())
        (numbers,) = StockSession(model_that_gives(name, blank), options, [CPU_PROVIDER]).run(None, {})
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
            if own is not None and self.has_any([name]):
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
