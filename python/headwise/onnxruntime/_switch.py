"""Serves the sessions that other code makes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from . import _compat
from ._session import Serving, open_session, report_fallbacks


def _initialize(unpad: bool, session: Any, stock: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
    session._headwise = Serving(unpad, expects_attention=False)
    stock(*arguments, **settings)
    report_fallbacks(session)


def _set_providers(session: Any, stock: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
    stock(*arguments, **settings)
    report_fallbacks(session)


def enable(unpad: bool = False) -> None:
    """From now on, each `onnxruntime.InferenceSession` that is made opens its model as Headwise's session does.

    That holds in every thread, however the class was imported. With `unpad`, they do no work on a batch's padding.
    """
    if _compat.opens_what_it_is_given.holds():
        wrappers: dict[str, Callable[..., None]] = {
            "__init__": partial(_initialize, unpad),
            "set_providers": _set_providers,
            _compat.OPEN: open_session,
        }
        _compat.replace_methods(wrappers)


def disable() -> None:
    """Undoes `enable`. Sessions that are open stay as they are."""
    _compat.replace_methods({})


@contextmanager
def enabled() -> Iterator[None]:
    """For a block, unless the switch is on already."""
    with ExitStack() as stack:
        if not _compat.has_replaced_methods():
            enable()
            stack.callback(disable)
        yield
