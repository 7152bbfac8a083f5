"""A quick comparison of each kernel with the float64 reference, and of each host with what is assumed of it."""

import warnings
from collections.abc import Iterator
from importlib import import_module, metadata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._engine import ndarrays
from .._engine.hosts import ADAPTERS, ASSUMPTIONS
from .._engine.options import collect


class Outcome(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def _run(inputs: list[Any], options: dict[str, Any], reference: bool) -> list[NDArray[Any]]:
    """The result, and the gradients of its sum of squares."""
    q, k, v = inputs
    call = _core.Call(q, k, v, collect(ndarrays, q, options), None, reference)
    output = np.empty(call.output_shape, q.dtype)
    statistics = np.empty((*output.shape[:-1], 2), np.result_type(q.dtype, np.float32))
    call.forward(output, None, statistics)
    gradients = [None if x is None else np.empty_like(x) for x in inputs]
    call.backward(output, statistics, output, None, (*gradients, None, None))
    return [output, *(gradient for gradient in gradients if gradient is not None)]


def self_test() -> Iterator[Outcome]:
    random = np.random.default_rng(0)
    every_option = {
        "mask": random.random((70, 90)) < 0.8,
        "bias": random.standard_normal((4, 1, 90)),
        "window": (50, 10),
        "offset": 20,
        "key_lengths": [90, 77],
        "softcap": 5.0,
        "alibi": [0.1, 0.05, 0.02, 0.01],
        "sinks": [0.0, 1.0, -1.0, 2.0],
        "dropout": 0.1,
        "seed": 1,
    }
    cases: list[tuple[str, type, int, int, dict[str, Any], float, float]] = [
        ("causal prefill, float32", np.float32, 200, 200, {"causal": True}, 5e-6, 2e-5),
        ("causal prefill, float16", np.float16, 200, 200, {"causal": True}, 1e-3, 3e-3),
        ("decode, float32", np.float32, 1, 1000, {}, 5e-6, 2e-5),
        ("every option, float16", np.float16, 70, 90, every_option, 1e-3, 3e-3),
        ("every option, float64", np.float64, 70, 90, every_option, 1e-13, 1e-12),
        ("weights, float32", np.float32, 70, 90, every_option, 5e-6, 2e-5),
    ]
    for name, dtype, queries, keys, options, *allowed in cases:
        inputs: list[Any] = [
            random.standard_normal((2, *sizes, 40)).astype(dtype) for sizes in ((4, queries), (2, keys), (2, keys))
        ]
        if name.startswith("weights"):
            inputs[2] = None
        expected = _run([None if x is None else x.astype(np.float64) for x in inputs], options, reference=True)
        errors = [
            np.linalg.norm(ours - exact) / np.linalg.norm(exact)
            for ours, exact in zip(_run(inputs, options, False), expected, strict=True)
        ]
        yield Outcome(name, float(errors[0]), allowed[0])
        yield Outcome(f"{name}, backward", float(np.max(errors[1:])), allowed[1])


def check_hosts() -> Iterator[dict[str, Any]]:
    """For each installed host: its version, why its adapter cannot be imported if so, and each assumption's outcome."""
    for host in ADAPTERS:
        try:
            version, failure = metadata.version(host), None
        except metadata.PackageNotFoundError:
            continue
        try:
            import_module(f"headwise.{host}")
        except Exception as error:  # A broken host must not hide the rest of the report.
            failure = f"{type(error).__name__}: {error}"
        with warnings.catch_warnings():  # A check may use what its host warns of, such as nested tensors.
            warnings.simplefilter("ignore")
            assumptions = [
                {"name": x.name, "purpose": x.purpose, "otherwise": x.otherwise, "mismatch": x.unsupported_reason()}
                for x in ASSUMPTIONS
                if x.host == host
            ]
        if failure or assumptions:
            yield {"name": host, "version": version, "import_error": failure, "assumptions": assumptions}
