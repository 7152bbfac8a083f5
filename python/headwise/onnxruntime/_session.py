"""The session: ours where that opens, and otherwise the stock one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from .._engine.fallback import report_fallback
from .._engine.hosts import too_old_reason
from .._engine.status import Status
from . import _compat
from ._compat import CPU_PROVIDER, copy_of
from ._files import CannotRewriteError, Source, label_of, parse, reason_for
from ._library import library_path
from ._node import DOMAIN
from ._options import entry
from ._prepare import prepare
from ._rewrite import NO_ATTENTION, Report
from ._weights import all_nodes

#: Azure's runs none of a model's own operators.
_CPU_PROVIDERS = (CPU_PROVIDER, "AzureExecutionProvider")


def _accelerator(names: Iterable[str]) -> str | None:
    return next((name for name in names if name not in _CPU_PROVIDERS), None)


def _installed_providers() -> list[str]:
    return [*onnxruntime.get_available_providers(), *(device.ep_name for device in onnxruntime.get_ep_devices())]


def _may_choose_accelerator(options: Any) -> bool:
    """Options tell whether they have providers, but not which."""
    return options is not None and options.has_providers() and _accelerator(_installed_providers()) is not None


def _unsupported_reason(source: str | bytes, options: Any, providers: Sequence[Any] | None) -> str | None:
    if reason := too_old_reason("onnxruntime", onnxruntime.__version__):
        return reason
    if options is not None and (reason := _compat.copies_options.unsupported_reason()):
        return reason
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    if _accelerator(names) and (name := _accelerator(name for name in names if name in _installed_providers())):
        return f"the session runs on {name}"
    if _may_choose_accelerator(options):
        return "the session's providers are set on its options, and may not be the CPU's"
    looks_like_ort = Path(source).suffix.lower() == ".ort" if isinstance(source, str) else source[4:8] == b"ORTM"
    if (entry(options, "session.load_model_format") or ("ORT" if looks_like_ort else "ONNX")) == "ORT":
        return "the model is in the ORT format, which cannot be rewritten"
    if options is not None and (
        options.optimized_model_filepath
        or entry(options, "session.optimized_model_filepath")
        or entry(options, "ep.context_enable") == "1"
    ):
        return "the session saves its model, and that file must open without Headwise"
    return None


@dataclass
class Serving:
    """What was asked for a session, and what came of it. The session holds it as `_headwise`."""

    unpad: bool
    #: False where the user did not pick this model for Headwise, so that having no attention is no news.
    expects_attention: bool = True
    report: Report = field(default_factory=Report)

    def status(self) -> Status:
        report = self.report
        if not report.served and not report.left:
            return Status(False, with_host={"attention": report.failure or NO_ATTENTION})
        with_host = {"padding": report.padding_reason} if report.padding_reason else {}
        if report.left:
            left = report.left.total()
            with_host[f"{left} of {left + report.served} attention blocks"] = "; or ".join(report.left)
        return Status(report.served > 0, report.is_unpadded, with_host)


def report_fallbacks(session: Any) -> None:
    """Not while the session is being opened: ONNX Runtime would take a strict mode's error for a provider's."""
    if serving := getattr(session, "_headwise", None):
        for reason, outcome in serving.report.fallbacks().items():
            if serving.expects_attention or reason != NO_ATTENTION:
                report_fallback(reason, outcome=f"{outcome} in {label_of(_compat.source_of(session)[0])}")


def _converted_report(session: Any) -> Report | None:
    """Of a session on a model that came with our operators. None if it has none, or cannot be read any more."""
    try:
        kinds = [node.op_type for node in all_nodes(parse(_compat.source_of(session)[0])) if node.domain == DOMAIN]
    except (OSError, ValueError, AttributeError):
        return None
    return Report(present=sum("Attention" in x for x in kinds), is_unpadded="KeptTokens" in kinds) if kinds else None


def status_of(session: Any) -> Status | None:
    """None for a stock session in whose model nothing of ours is found."""
    changed = _compat.opens_what_it_is_given.unsupported_reason()  # `enable` then marks no session.
    serving: Any = getattr(session, "_headwise", changed and Serving(False, report=Report(failure=changed)))
    found = serving.status() if serving else None
    report = None if found and found.served else _converted_report(session)
    return Status(True, report.is_unpadded) if report else found


def _open_rewritten(session: Any, create: Callable[[], None], providers: Sequence[Any] | None, unpad: bool) -> Report:
    """It is not opened if the report has no block of ours."""
    source, options, reads_config = _compat.source_of(session)
    if reason := _unsupported_reason(source, options, providers):
        raise CannotRewriteError(reason)
    with ExitStack() as files:
        model, own, report = prepare(source, options, reads_config, unpad, files)
        if model is None:
            return report
        with _compat.opening_instead(session, model, own, copy_of(options)):
            try:
                create()
            except Exception as error:
                if own is not options:
                    raise
                raise CannotRewriteError(
                    "the model has custom operators, and did not open with ours beside them; "
                    "its options must register headwise.onnxruntime.library_path() too"
                ) from error
            if name := _accelerator(session.get_providers()):
                raise CannotRewriteError(f"the session runs on {name}")
    return report


def _open_as_given(session: Any, create: Callable[[], None], serving: Serving) -> None:
    try:
        create()
    except Exception as error:
        # The model may have our operators already. Otherwise the stock session's own error is the one to give.
        source, options, _ = _compat.source_of(session)
        try:
            if _may_choose_accelerator(options):
                raise
            own = copy_of(options)
            own.register_custom_ops_library(library_path())
            with _compat.opening_instead(session, source, own, copy_of(options)):
                create()
        except Exception:
            raise error from None
        serving.report = _converted_report(session) or Report(present=1)


def open_session(session: Any, stock: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
    """In the place of `stock`, the method by which the session would open its model. The providers come first."""
    create = partial(stock, *arguments, **settings)
    serving = getattr(session, "_headwise", None)
    if serving is None or _compat.opens_what_it_is_given.unsupported_reason():
        create()
        return
    try:
        serving.report = _open_rewritten(session, create, arguments[0], serving.unpad)
    except Exception as error:
        serving.report = Report(failure=reason_for(error))
    if not serving.report.served:
        _open_as_given(session, create, serving)


class InferenceSession(_compat.StockSession):
    """ONNX Runtime's session, on the model with its attention rewritten in memory.

    Where that fails for any reason, it is the stock session on the model as it was given, with a `FallbackWarning`.
    With `unpad` it does no work on a batch's padding, if that can be shown to be safe, and its outputs are zeros there.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        unpad: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(path_or_bytes, onnx.ModelProto):
            path_or_bytes = path_or_bytes.SerializeToString()
        self._headwise = Serving(unpad, report=Report(failure=_compat.opens_what_it_is_given.unsupported_reason()))
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        report_fallbacks(self)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        super().set_providers(providers, provider_options)
        report_fallbacks(self)

    def _create_inference_session(self, *arguments: Any, **settings: Any) -> None:
        """It is `_compat.OPEN`."""
        open_session(self, super()._create_inference_session, *arguments, **settings)
