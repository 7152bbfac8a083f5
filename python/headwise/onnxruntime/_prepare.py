"""From a caller's model and options to the ones that a session with our operator is opened on."""

import gc
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ._files import CannotRewriteError, editable, parse
from ._handover import hand_over
from ._library import library_path
from ._node import DOMAIN
from ._options import SuppliedWeights, copy_of, entry
from ._rewrite import NO_ATTENTION, may_be_attention, rewrite
from ._weights import all_nodes, external_tensors, locate, make_relative

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
#: From here on, a second copy of the weights costs more than a full garbage collection.
_MANY_BYTES = 32 << 20
_HOSTS_DOMAINS = ("ai.onnx", "ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "com.microsoft.nchwc")


@dataclass
class Prepared:
    #: None if there is nothing for Headwise to run.
    model: str | bytes | None
    options: Any
    #: Why any attention stays with ONNX Runtime.
    fallbacks: list[str]


def _custom_domain(message: onnx.ModelProto) -> str | None:
    """One whose operators can only come from a library on the caller's options."""
    known = {"", DOMAIN, *_HOSTS_DOMAINS, *(function.domain for function in message.functions)}
    return next((str(node.domain) for node in all_nodes(message) if node.domain not in known), None)


def _weights_folder(file: Path | None, options: Any) -> Path:
    given = entry(options, WEIGHTS_FOLDER)
    if file is None:
        return Path(given)
    if given and Path(given).resolve() != file.parent.resolve():  # Releases differ on which of the two counts.
        raise CannotRewriteError("the options name another folder for the weights than the model's own")
    return file.parent


def _prepare(source: str | bytes, given: Any, reads_config: bool, files: ExitStack) -> Prepared:
    message, file = parse(source), Path(source) if isinstance(source, str) else None
    if not any(may_be_attention(node.op_type) for node in all_nodes(message)):
        raise CannotRewriteError(NO_ATTENTION)
    if reads_config and any(note.key == "ort_config" for note in message.metadata_props):
        raise CannotRewriteError("the session takes its options from the model")
    supplied = None if given is None else SuppliedWeights(given)
    folder = _weights_folder(file, given) if external_tensors(message) else None
    locate(message, folder, file, supplied.has_external if supplied else None)
    custom, model = _custom_domain(message), editable(message)
    with supplied.in_place(model) if supplied else nullcontext():
        report = rewrite(model)
    if not (report.rewritten or report.present):
        return Prepared(None, given, report.fallbacks())

    if custom is not None:
        # A copy would lack that library. The caller's own options serve if they have ours too, and need no folder.
        if folder is not None:
            raise CannotRewriteError(f"the model has both external weights and custom operators, of {custom}")
        return Prepared(hand_over(model, files), given, report.fallbacks())
    options = copy_of(given)
    options.register_custom_ops_library(library_path())
    if folder is None:
        return Prepared(hand_over(model, files), options, report.fallbacks())
    message = ir.to_proto(model)
    start, named = make_relative(message, folder.resolve()), entry(options, WEIGHTS_FOLDER)
    if start and not (named and Path(named).resolve() == start):
        options.add_session_config_entry(WEIGHTS_FOLDER, str(start))
    return Prepared(message.SerializeToString(), options, report.fallbacks())


def prepare(source: str | bytes, given: Any, reads_config: bool, files: ExitStack) -> Prepared:
    """`given` is the caller's options, or None. `reads_config` is ONNX Runtime's `read_config_from_model`.

    The session must be opened before `files` is closed.
    """
    prepared = _prepare(source, given, reads_config, files)
    if (Path(source).stat().st_size if isinstance(source, str) else len(source)) > _MANY_BYTES:
        gc.collect()  # The graph has cycles, and holds a copy of the weights.
    return prepared
