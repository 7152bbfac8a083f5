"""The session: ours where that opens, and otherwise the stock one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from .._engine.fallback import report_fallback
from ._files import CannotRewriteError, Source, reason_for
from ._library import library_path
from ._options import CPU_PROVIDER, copy_of, entry
from ._prepare import prepare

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


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """ONNX Runtime's session, on the model with its attention rewritten in memory.

    Where that fails for any reason, it is the stock session on the model as it was given, with a `FallbackWarning`.
    """

    # The base class's, from which it opens the session.
    _model_path: str | None
    _model_bytes: bytes | None
    _sess_options: Any

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(path_or_bytes, onnx.ModelProto):
            path_or_bytes = path_or_bytes.SerializeToString()
        self._fallbacks = ["this release of ONNX Runtime opens its sessions in a way that Headwise does not know"]
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self._report_fallbacks()

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        super().set_providers(providers, provider_options)
        self._report_fallbacks()

    def _report_fallbacks(self) -> None:
        """Not while the session is being opened: the base class would take a strict mode's error for a provider's."""
        for reason in self._fallbacks:
            report_fallback(reason)

    def _create_inference_session(self, providers: Sequence[Any] | None, *arguments: Any, **settings: Any) -> None:
        """The base class calls this to open the session, and again whenever its providers change."""
        create = partial(super()._create_inference_session, providers, *arguments, **settings)
        source, options = self._model_path or self._model_bytes or b"", self._sess_options
        try:
            if self._open_rewritten(create, source, options, providers):
                return
        except Exception as error:
            self._fallbacks = [reason_for(error)]
        self._open_as_given(create, source, options)

    def _open(self, create: Callable[[], None], source: str | bytes, options: Any) -> None:
        """Afterwards the attributes that libraries read are the caller's again, and say nothing of our changes."""
        callers = (self._model_path, self._model_bytes, self._sess_options)
        self._model_path, self._model_bytes = (source, None) if isinstance(source, str) else (None, source)
        self._sess_options = options
        try:
            create()
        finally:
            self._model_path, self._model_bytes, self._sess_options = callers

    def _open_rewritten(
        self, create: Callable[[], None], source: str | bytes, options: Any, providers: Sequence[Any] | None
    ) -> bool:
        if reason := _unsupported_reason(source, options, providers):
            raise CannotRewriteError(reason)
        with ExitStack() as files:
            prepared = prepare(source, options, self._read_config_from_model, files)
            self._fallbacks = prepared.fallbacks
            if prepared.model is None:
                return False
            reported = copy_of(options)
            try:
                self._open(create, prepared.model, prepared.options)
            except Exception as error:
                if prepared.options is not options:
                    raise
                raise CannotRewriteError(
                    "the model has custom operators, and did not open with ours beside them; "
                    "its options must register headwise.onnxruntime.library_path() too"
                ) from error
        if name := _accelerator(self.get_providers()):
            raise CannotRewriteError(f"the session runs on {name}")
        self._sess_options = reported
        return True

    def _open_as_given(self, create: Callable[[], None], source: str | bytes, options: Any) -> None:
        try:
            create()
        except Exception as error:
            # The model may have our operators already. Otherwise the stock session's own error is the one to give.
            if _may_choose_accelerator(options):
                raise
            try:
                own, reported = copy_of(options), copy_of(options)
                own.register_custom_ops_library(library_path())
                self._open(create, source, own)
            except Exception:
                raise error from None
            self._sess_options, self._fallbacks = reported, []
