"""How an attention call finds the `capture` that it runs under."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._recorder import Recorder

#: Those of every thread. Calls look here first: it costs less, and a compiler can trace it.
open_captures: list["Recorder"] = []
current: ContextVar["Recorder | None"] = ContextVar("headwise.capture", default=None)
