"""One row of a table: what is run, and what was measured."""

import functools
import importlib.util
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import _core
from ..compare.comparison import differences
from .shapes import Shape
from .timing import median_seconds

OURS = "Headwise"
#: Sets a peer up, and gives the function to time.
Maker = Callable[[], Callable[[], Any]]
#: What was measured, as `--json` prints it. `compared` makes the usual kind.
Row = dict[str, Any]


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def deferred(module: str, function: str, *arguments: Any) -> Callable[[], Any]:
    """A call into a module of this folder, which is imported only then, since it needs a package that may be broken."""
    return lambda: getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)


@dataclass(frozen=True)
class Settings:
    """The options of `headwise bench`. A table gets its own `shapes`."""

    rounds: int
    #: Tells the user what is being timed.
    announce: Callable[[str], None]
    shapes: Sequence[Shape]
    device: str
    threads: int | None
    model: Path | None
    depths: Sequence[int]
    #: A libggml.so, as the peer in place of llama-cpp-python's.
    ggml: Path | None
    kinds: Sequence[str]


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
    #: Adds what only this table's rows have.
    finish: Callable[[Row], Row] = dict


def compared(name: str, shape: str, seconds: dict[str, float], asides: Collection[str] = (), **known: Any) -> Row:
    """A row with Headwise's speed-up over each of the others.

    `errors` are relative to the result in float64, and `failures` say why a peer could not run the job.
    """
    speedups = {peer: time / seconds[OURS] for peer, time in seconds.items() if peer != OURS}
    fastest = min((peer for peer in speedups if peer not in asides), key=speedups.__getitem__, default=None)
    row: Row = {"name": name, "shape": shape, "seconds": seconds, "fastest_peer": fastest}
    row |= {"speedup": fastest and speedups[fastest], "aside_speedups": {x: speedups[x] for x in asides}}
    row |= dict.fromkeys(("gflops", "share_of_fma_peak", "share_of_read_bandwidth", "difference"))
    return row | {"errors": {}, "failures": {}} | known


def with_every_peer(row: Row) -> Row:
    """Shows the slower peers too."""
    seconds = row["seconds"]
    return row | {
        "aside_speedups": {x: seconds[x] / seconds[OURS] for x in seconds if x not in (OURS, row["fastest_peer"])}
    }


class DisagreementError(RuntimeError):
    """The contenders' results differ, so their times are worthless."""


def require_agreement(name: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise DisagreementError(f"{name}: Headwise and a peer differ by {difference:.1e}; expected {tolerance:.0e}")


def relative_difference(first: Any, second: Any) -> float:
    if isinstance(first, (tuple, list)):
        return max(relative_difference(*pair) for pair in zip(first, second, strict=True))
    if getattr(first, "is_cuda", False):
        return float((first.detach().float() - second.detach()).norm() / second.detach().float().norm())
    ours, theirs = (x.detach().double().numpy() if hasattr(x, "detach") else x for x in (first, second))
    return float(differences([ours], [theirs])[0])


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


limits = functools.cache(Limits)


def _start_peers(workload: Workload) -> dict[str, str]:
    """Adds those that run to the contenders, and says why the others failed."""
    failures = {}
    for name, make in workload.makers.items():
        try:
            function = make()
            function()
        except Exception as error:  # Theirs have no narrower common base.
            failures[name] = " ".join(str(error).split()) or type(error).__name__
        else:
            workload.contenders[name] = function
    return failures


def measure(workload: Workload, settings: Settings) -> Row:
    settings.announce(workload.name)
    failures = _start_peers(workload)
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

    functions, operations, bytes_read = workload.contenders | workload.asides, workload.operations, workload.bytes_read
    functions |= {"fma": limits().multiply_add} if operations else {}
    functions |= {"read": limits().read} if bytes_read else {}
    seconds = median_seconds(functions, settings.rounds * workload.rounds_factor)
    fma, read, ours = seconds.pop("fma", math.nan), seconds.pop("read", math.nan), seconds[OURS]
    row = compared(workload.name, workload.shape, seconds, workload.asides, errors=errors, failures=failures)
    if operations:
        row |= {"gflops": operations / ours / 1e9, "share_of_fma_peak": operations / ours / (limits().operations / fma)}
    if bytes_read:
        row["share_of_read_bandwidth"] = bytes_read / ours / (limits().read() / read)
    return workload.finish(row | {"difference": difference})
