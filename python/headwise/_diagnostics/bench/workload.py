"""One row of a table: what is run, and what was measured."""

import importlib.util
import math
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import _core
from .timing import median_seconds

OURS = "Headwise"
#: Sets a peer up, and gives the function to time.
Maker = Callable[[], Callable[[], Any]]


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def maker(module: str, function: str, *arguments: Any) -> Maker:
    """The peer's module is imported late, since a broken installation is a failure too."""
    return lambda: getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)


@dataclass
class Workload:
    name: str
    shape: str
    #: Each returns its result, in the same layout.
    contenders: dict[str, Callable[[], Any]]
    #: Shown beside the peers, but not counted as one.
    asides: dict[str, Callable[[], Any]] = field(default_factory=dict)
    #: More peers, which may fail to start.
    makers: dict[str, Maker] = field(default_factory=dict)
    operations: float | None = None
    bytes_read: int | None = None
    #: The relative difference from a peer past which the timing is worthless.
    tolerance: float = 1e-4
    #: Gives the difference, where the contenders' own results cannot be compared.
    check: Callable[[], float] | None = None
    #: From the contenders' results, their errors against float64. Then only ours must be within the tolerance.
    errors: Callable[[dict[str, Any]], dict[str, float]] | None = None
    #: A short job whose time varies widely gets this many times the rounds.
    rounds_factor: int = 1


@dataclass
class Row:
    name: str
    shape: str
    seconds: dict[str, float]
    fastest_peer: str | None
    #: The fastest peer's time over ours.
    speedup: float | None
    aside_speedups: dict[str, float]
    gflops: float | None = None
    share_of_fma_peak: float | None = None
    share_of_read_bandwidth: float | None = None
    difference: float | None = None
    #: Relative to the result in float64, where that was computed.
    errors: dict[str, float] = field(default_factory=dict)
    #: The peers that could not run it, and why.
    failures: dict[str, str] = field(default_factory=dict)


def compared(name: str, shape: str, seconds: dict[str, float], asides: Collection[str] = ()) -> Row:
    """A row with Headwise's speed-up over each of the others."""
    ours = seconds[OURS]
    fastest = min(
        (peer for peer in seconds if peer != OURS and peer not in asides), key=seconds.__getitem__, default=None
    )
    speedup = None if fastest is None else seconds[fastest] / ours
    return Row(name, shape, seconds, fastest, speedup, {aside: seconds[aside] / ours for aside in asides})


class DisagreementError(RuntimeError):
    """The contenders' results differ, so their times are worthless."""


def require_agreement(name: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise DisagreementError(f"{name}: Headwise and a peer differ by {difference:.1e}; expected {tolerance:.0e}")


def report_table(measure_rows: Callable[[], list[dict[str, Any]]], skipped: str | None = None) -> dict[str, Any]:
    """A disagreement voids its own table, and leaves the others of a long run standing."""
    try:
        rows, error = [] if skipped else measure_rows(), None
    except DisagreementError as disagreement:
        rows, error = [], str(disagreement)
    speedups = [row["speedup"] for row in rows if row.get("speedup")]
    return {
        "rows": rows,
        "skipped": skipped,
        "error": error,
        "geometric_mean": statistics.geometric_mean(speedups) if speedups else None,
    }


def relative_difference(first: Any, second: Any) -> float:
    if isinstance(first, (tuple, list)):
        return max(relative_difference(*pair) for pair in zip(first, second, strict=True))
    if getattr(first, "is_cuda", False):
        return float((first.detach().float() - second.detach()).norm() / second.detach().float().norm())
    ours, theirs = (x if isinstance(x, np.ndarray) else x.detach().double().numpy() for x in (first, second))
    return float(np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs.astype(np.float64)))


class Limits:
    """What the machine can do at best. Its speed drifts, so these loops run in the same rounds as the contenders."""

    def __init__(self) -> None:
        self._for_torch = is_installed("torch")
        self._memory = b"\x01" * (512 << 20)
        self.operations = self.multiply_add()

    def multiply_add(self) -> float:
        return _core.multiply_add_loop(self._for_torch)

    def read(self) -> float:
        return _core.read_loop(self._memory, self._for_torch)

    def measure(self, rounds: int) -> dict[str, float]:
        seconds = median_seconds({"fma": self.multiply_add, "read": self.read}, rounds)
        return {
            "fma_gflops": self.operations / seconds["fma"] / 1e9,
            "read_gb_per_second": self.read() / seconds["read"] / 1e9,
        }


def _started(workload: Workload) -> tuple[Workload, dict[str, str]]:
    contenders, failures = dict(workload.contenders), {}
    for name, make in workload.makers.items():
        try:
            function = make()
            function()
        except Exception as error:  # Theirs have no narrower common base.
            failures[name] = " ".join(str(error).split()) or type(error).__name__
        else:
            contenders[name] = function
    return replace(workload, contenders=contenders), failures


def measure(workload: Workload, limits: Limits, rounds: int) -> Row:
    workload, failures = _started(workload)
    others = {name: function for name, function in (workload.contenders | workload.asides).items() if name != OURS}
    difference, errors = None, {}
    if workload.errors is not None:
        errors = workload.errors({name: function() for name, function in workload.contenders.items()})
        difference = errors[OURS]
    elif workload.check is not None:
        difference = workload.check()
    elif others:
        result = workload.contenders[OURS]()
        difference = max(relative_difference(result, function()) for function in others.values())
    if difference is not None:
        require_agreement(workload.name, difference, workload.tolerance)

    loops: dict[str, Callable[[], Any]] = {}
    if workload.operations:
        loops["fma"] = limits.multiply_add
    if workload.bytes_read:
        loops["read"] = limits.read
    seconds = median_seconds(workload.contenders | workload.asides | loops, rounds * workload.rounds_factor)
    fma, read = seconds.pop("fma", math.nan), seconds.pop("read", math.nan)
    ours = seconds[OURS]
    return replace(
        compared(workload.name, workload.shape, seconds, workload.asides),
        gflops=workload.operations / ours / 1e9 if workload.operations else None,
        share_of_fma_peak=workload.operations / ours / (limits.operations / fma) if workload.operations else None,
        share_of_read_bandwidth=workload.bytes_read / ours / (limits.read() / read) if workload.bytes_read else None,
        difference=difference,
        errors=errors,
        failures=failures,
    )
