"""Every private name and every patch of ONNX Runtime and of onnx_ir that Headwise uses."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from .._engine.hosts import assumption

CPU_PROVIDER = "CPUExecutionProvider"
#: The method by which a session opens its model: when it is made, and again whenever its providers change.
OPEN = "_create_inference_session"
# Bound now, since a program may put our class in its place.
_HostsSession = onnxruntime.InferenceSession


class StockSession(_HostsSession):  # type: ignore[misc, valid-type]
    """A session that `wrap_methods` does not reach."""


def wrap_methods(wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Changes the class itself, and so also reaches subclasses and code that has imported it already.

    Each wrapper gets the session, the method that it replaces, and the arguments.
    """
    for name, wrapper in wrappers.items():
        setattr(_HostsSession, name, _wrapped(getattr(_HostsSession, name), wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(session: Any, /, *arguments: Any, **settings: Any) -> Any:
        if isinstance(session, StockSession):
            return original(session, *arguments, **settings)
        return wrapper(session, partial(original, session), *arguments, **settings)

    return method


def source_of(session: Any) -> tuple[str | bytes, Any, bool]:
    """What the session is about to open: its model, its options, and whether it reads more options from the model."""
    return session._model_path or session._model_bytes or b"", session._sess_options, session._read_config_from_model


@contextmanager
def opening_instead(session: Any, source: str | bytes, options: Any, reported: Any) -> Iterator[None]:
    """Afterwards the attributes that libraries read say nothing of our changes, and its options are `reported`."""
    callers = (session._model_path, session._model_bytes, session._sess_options)
    session._model_path, session._model_bytes = (source, None) if isinstance(source, str) else (None, source)
    session._sess_options = options
    try:
        yield
    finally:
        session._model_path, session._model_bytes, session._sess_options = callers
    session._sess_options = reported


def model_that_gives(name: str, numbers: np.ndarray) -> bytes:
    tensor = numpy_helper.from_array(numbers, name)
    output = helper.make_tensor_value_info(f"{name} given", tensor.data_type, None)
    graph = helper.make_graph([helper.make_node("Identity", [name], [output.name])], "probe", [], [output], [tensor])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def copy_of(options: Any) -> Any:
    """All but the providers and the custom operators, which a session's own copy of its options lacks."""
    if options is None:
        return onnxruntime.SessionOptions()
    from onnxruntime.capi import _pybind_state

    # It is never initialized, so it applies no option to its model. Only a profile's file is begun so early.
    session = _pybind_state.InferenceSession(options, model_that_gives("probe", np.zeros(1)), False, False)
    if profile := session.end_profiling():
        Path(profile).unlink(missing_ok=True)
    return session.session_options


def _quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


@assumption(
    "onnxruntime",
    f"InferenceSession.{OPEN}",
    purpose="to open the rewritten model in the place of the given one",
    otherwise="sessions run their models as they are",
)
def opens_what_it_is_given() -> bool:
    given, other = (model_that_gives("probe", np.full(1, number)) for number in (1.0, 2.0))
    sources = []

    def open_other(session: Any, providers: Any, /, *arguments: Any, **settings: Any) -> None:
        source, options, _ = source_of(session)
        sources.append((source, providers))
        with opening_instead(session, other, options, options):
            getattr(StockSession, OPEN)(session, providers, *arguments, **settings)

    session = type("Trial", (StockSession,), {OPEN: open_other})(given, _quiet_options(), [CPU_PROVIDER])
    return sources == [(given, [CPU_PROVIDER])] and session.run(None, {})[0].item() == 2


@assumption(
    "onnxruntime",
    "capi._pybind_state.InferenceSession",
    purpose="to copy a caller's SessionOptions, which must stay as they are",
    otherwise="sessions that are given options run their models as they are",
)
def copies_options() -> bool:
    copy = copy_of(options := _quiet_options())
    is_alike = copy.intra_op_num_threads == 1
    copy.intra_op_num_threads = 2
    return bool(is_alike and options.intra_op_num_threads == 1)


# onnx_ir imports sympy, which takes 35 MB, for arithmetic on symbolic sizes. Headwise never asks for that.

#: As it is imported, onnx_ir puts these in a table, from which it calls them.
_LISTED = ("Max", "Min", "Mod", "floor", "sqrt")
#: What it was given in their place. These can be called, and nothing more.
_deferred_functions: list[Callable[..., Any]] = []


class _DeferredSympy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get("sympy") is self:
            if name in _LISTED:
                _deferred_functions.append(lambda *given, **named: getattr(self, name)(*given, **named))
                return _deferred_functions[-1]
            del sys.modules["sympy"]
        return getattr(import_module("sympy"), name)


@assumption(
    "onnxruntime",
    "onnx_ir's table of sympy's functions",
    purpose="to import onnx_ir and leave sympy until something uses it",
    otherwise="sympy is imported too",
)
def defers_sympy() -> bool:
    """Imports onnx_ir, which must keep those functions nowhere else."""
    sys.modules.setdefault("sympy", stand_in := _DeferredSympy("sympy"))
    try:
        onnx_ir = import_module("onnx_ir")
    finally:
        if sys.modules.get("sympy") is stand_in:
            del sys.modules["sympy"]
    return all(x in onnx_ir._symbolic_shapes._ALLOWED_FUNCTIONS.values() for x in _deferred_functions)


if defers_sympy.unsupported_reason() and _deferred_functions:  # The next import of onnx_ir then starts afresh.
    for _name in [name for name in sys.modules if name.partition(".")[0] == "onnx_ir"]:
        del sys.modules[_name]
