import gc
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from .._engine.fallback import report_fallback
from .._engine.plugins import FOLDER, PLUGIN_SUFFIX, count_calls_of
from ._files import Source, external_tensors, load, warn_of_leftovers, weights_path
from ._rewrite import rewrite

_LIBRARY = FOLDER / "lib" / f"libheadwise_onnxruntime{PLUGIN_SUFFIX}"
#: Azure's runs none of a model's own operators.
_CPU_PROVIDERS = ("CPUExecutionProvider", "AzureExecutionProvider")
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_BYTES = 128 << 20
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()


def library_path() -> str:
    """The custom-operator library, for `SessionOptions.register_custom_ops_library`."""
    if not _LIBRARY.is_file():
        raise RuntimeError(f"{_LIBRARY} is missing; install Headwise again")
    count_calls_of(_LIBRARY, "headwise_onnxruntime_calls")
    return str(_LIBRARY)


def _obstacle(source: Source, providers: Sequence[Any] | None) -> str | None:
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    if others := [
        name for name in names if name not in _CPU_PROVIDERS and name in onnxruntime.get_available_providers()
    ]:
        return f"the session runs on {others[0]}"
    has_suffix = isinstance(source, (str, os.PathLike)) and Path(source).suffix == ".ort"
    if has_suffix or (isinstance(source, bytes) and source[4:8] == b"ORTM"):
        return "the model is in the ORT format, which cannot be rewritten"
    return None


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """ONNX Runtime's session, on the model with its attention rewritten in memory."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = onnxruntime.SessionOptions() if sess_options is None else sess_options
        if options not in _prepared:
            options.register_custom_ops_library(library_path())
            _prepared.add(options)
        if obstacle := _obstacle(path_or_bytes, providers):
            report_fallback(obstacle)
        else:
            path_or_bytes = self._rewritten(path_or_bytes, options)
            if isinstance(path_or_bytes, Path):
                gc.collect()  # The graph has cycles, and holds a copy of the weights.
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)

    def _rewritten(self, source: Source, options: Any) -> bytes | Path:
        model = load(source)
        warn_of_leftovers(rewrite(model))
        if external_tensors(model):
            if isinstance(source, (str, os.PathLike)):
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(Path(source).absolute().parent))
        elif (
            sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
            > _MOST_BYTES
        ):
            # A session keeps the bytes that it was made from, which would double its memory. It maps a file.
            path = Path(tempfile.mkdtemp(prefix="headwise"), "model.onnx")
            weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)
            ir.save(model, path, external_data=weights_path(path).name)
            return path
        return bytes(ir.to_proto(model).SerializeToString())
