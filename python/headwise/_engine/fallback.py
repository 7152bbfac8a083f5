"""No fallback is silent."""

import os
import warnings
from collections.abc import Collection

from . import hooks


class FallbackWarning(UserWarning):
    """A call was served by the framework's own attention, not by Headwise's kernels."""


FALLS_BACK = "is falling back to the stock attention"
_reported: set[str] = set()


def is_strict() -> bool:
    return os.environ.get("HEADWISE_STRICT", "0") not in ("", "0")


def unknown_reason(arguments: Collection[str]) -> str | None:
    """For the arguments that a later host passes, and that would be wrong to drop."""
    return f"the call has arguments that Headwise does not know: {', '.join(sorted(arguments))}" if arguments else None


def report_fallback(reason: str, seconds: float = 0.0, *, outcome: str = FALLS_BACK) -> None:
    """Warn once for each text, or raise if HEADWISE_STRICT=1. `seconds` is what the stock attention took."""
    for profile in hooks.profiles:
        profile.note_fallback(reason, seconds)
    if is_strict():
        raise RuntimeError(f"Headwise cannot serve this call, and HEADWISE_STRICT forbids a fallback: {reason}")
    if (message := f"Headwise {outcome}: {reason}") not in _reported:
        _reported.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=3)
