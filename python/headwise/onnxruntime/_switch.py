"""Serves the sessions that other code makes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import _compat
from ._session import Serving, open_session, report_fallbacks

_ENABLE = "enable"
#: Who wants the switch on, which is `enable` or an open block, and whether with `unpad`.
_requests: dict[object, bool] = {}
_lock = threading.Lock()
_is_installed = False


def _initialize(session: Any, stock: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
    if requests := list(_requests.values()):
        session._headwise = Serving(any(requests), expects_attention=False)
    stock(*arguments, **settings)
    report_fallbacks(session)


def _set_providers(session: Any, stock: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
    stock(*arguments, **settings)
    report_fallbacks(session)


def _request(owner: object, unpad: bool) -> None:
    """The wrappers stay for good, since a session that is served opens its model again when its providers change."""
    global _is_installed
    with _lock:
        if not _is_installed and _compat.opens_what_it_is_given.holds():
            _compat.wrap_methods({"__init__": _initialize, "set_providers": _set_providers, _compat.OPEN: open_session})
            _is_installed = True
        _requests[owner] = unpad


def enable(unpad: bool = False) -> None:
    """From now on, each `onnxruntime.InferenceSession` that is made opens its model as Headwise's session does.

    That holds in every thread, however the class was imported. With `unpad`, they do no work on a batch's padding.
    """
    if unpad not in (True, False, None):  # A model or a session would count as true, and so change the outputs.
        raise TypeError(f"unpad is a {type(unpad).__name__}; expected a bool. enable() acts on every later session")
    _request(_ENABLE, unpad)


def disable() -> None:
    """Undoes `enable`. Sessions that are open stay as they are."""
    _requests.clear()


@contextmanager
def enabled() -> Iterator[None]:
    """For a block. An `enable` from before it or inside it outlasts it."""
    _request(owner := object(), False)
    try:
        yield
    finally:
        _requests.pop(owner, None)
