"""What Headwise needs of its hosts: their oldest versions, and the assumptions that their next ones may break."""

import contextvars
import pkgutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .fallback import report_fallback

Function = TypeVar("Function", bound=Callable[..., object])

#: The modules of `headwise` that adapt it, and that are imported only when they are used.
ADAPTERS = ("torch", "transformers", "keras", "flash_attn", "distributed", "llama_cpp", "onnxruntime")
#: As in pyproject.toml. An install without the extras takes whatever version of a host is there.
OLDEST = {"torch": (2, 10), "transformers": (5, 19), "onnxruntime": (1, 23)}


def too_old_reason(host: str, version: str) -> str | None:
    """Why this version of a host is not served, or None if it is."""
    if tuple(map(int, version.split(".")[:2])) >= OLDEST[host]:
        return None
    return f"Headwise needs {host} {'.'.join(map(str, OLDEST[host]))} or later, and this is {version}"


def find(path: str, default: Any = None) -> Any:
    """A name that a host may lack, such as "torch:_C._is_tracing". What precedes the colon is imported."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def constant_when_compiled(function: Function) -> Function:
    """Makes `torch.compile` call `function` once, while it traces, and keep the result.

    It is `torch.compiler.assume_constant_result`, without the second that importing the compiler takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def run_apart(trial: Callable[[], None]) -> None:
    """Runs `trial` in a thread of its own, which none of the caller's modes reach."""
    thread = threading.Thread(target=contextvars.Context().run, args=(trial,))
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down, or the process may have no more threads.
        trial()
    else:
        thread.join()


@dataclass(eq=False)
class Assumption:
    """Something that a host does not promise, such as a private name or how a patched method behaves.

    `check` tries the behaviour on a small input, and any exception is a mismatch. It runs on first use, in a thread of
    its own, which none of the caller's modes reach: tracers, autocast, `no_grad`, a default device or a capture. What
    belongs to the whole process it must leave alone, so it draws no random numbers and runs none of Headwise's kernels.
    """

    host: str
    name: str
    #: What Headwise uses it for.
    purpose: str
    #: What happens if it does not hold.
    otherwise: str
    check: Callable[[], object]
    #: None until it has been checked, and then empty if it holds. Threads that come at once may each run the check.
    mismatch: str | None = None

    def __post_init__(self) -> None:
        ASSUMPTIONS.append(self)

    def _run_check(self) -> None:
        try:
            self.mismatch = "" if self.check() else "it behaves differently"
        except Exception as error:
            self.mismatch = f"{type(error).__name__}: {error}"

    @constant_when_compiled
    def unsupported_reason(self) -> str | None:
        """None if it holds, or else a reason for `report_fallback`."""
        if self.mismatch is None:
            run_apart(self._run_check)
        if self.mismatch == "":
            return None
        return f"this version of {self.host} has changed {self.name} ({self.mismatch}), so {self.otherwise}"

    @constant_when_compiled
    def holds(self) -> bool:
        """Whether it may be relied on. If not, this reports a fallback."""
        if reason := self.unsupported_reason():
            report_fallback(reason, outcome="leaves some work to its host")
        return reason is None


#: Those of the adapters that have been imported. `headwise check` prints them.
ASSUMPTIONS: list[Assumption] = []


def assumption(host: str, name: str, *, purpose: str, otherwise: str) -> Callable[[Callable[[], object]], Assumption]:
    """A decorator that turns a check into an `Assumption`."""
    return partial(Assumption, host, name, purpose, otherwise)
