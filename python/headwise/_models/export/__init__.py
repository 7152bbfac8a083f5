"""Writes a model for PyTorch, Keras or ONNX. It needs none of the frameworks, and the result needs no Headwise."""

import json
import keyword
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ... import _core
from ..._io.files import atomic_path, check_unnamed, check_writable
from ..._io.log import log
from .graph import Graph
from .keras_source import keras_source
from .tokenizer import tokenizers
from .torch_source import torch_source

_TARGETS = {"torch": "torch", "pytorch": "torch", "keras": "keras", "tensorflow": "keras", "onnx": "onnx"}


def _main_file(path: Path, target: str) -> Path:
    suffix = ".onnx" if target == "onnx" else ".py"
    if path.is_dir() or (not path.suffix and target != "onnx" and not path.exists()):
        path.mkdir(exist_ok=True)
        return path / f"model{suffix}"
    if path.suffix.lower() not in (suffix, ""):
        what = "an ONNX file" if target == "onnx" else "Python source, with the weights beside it"
        raise ValueError(f"{path} would hold {what}; expected a name that ends in {suffix}, or a folder")
    if target != "onnx":
        if path.stem in ("torch", "keras", "tensorflow", "jax", "numpy"):
            raise ValueError(f"{path} would hide the module {path.stem} from programs beside it; choose another name")
        if not path.stem.isidentifier() or keyword.iskeyword(path.stem):
            log.warning("`import` cannot load %s; choose a name such as my_model.py", path)
    return path


def export(model: _core.Model, path: Path, to: str, inputs: Sequence[Path | None], force: bool) -> list[Path]:
    target = _TARGETS.get(str(to).lower())
    if target is None:
        raise ValueError(f"cannot export to {to!r}; expected torch, keras or onnx")
    main, language = _main_file(path, target), model.language()
    weights = main.with_suffix(".weights.npz")
    described = {".vocabulary.json": language} if language["source"] or language["classes"] else {}
    described |= tokenizers(model)
    written = [main, *[weights] * (target != "onnx"), *map(main.with_suffix, described)]
    for file in written:
        if file == path:
            check_writable(file, *inputs)
        else:
            check_unnamed(file, *inputs, force=force)
    graph = Graph(model)
    # No file replaces an old one until all are written.
    with ExitStack() as stack:
        drafts = {file: stack.enter_context(atomic_path(file)) for file in written}
        if target == "onnx":
            from .onnx_graph import onnx_bytes

            drafts[main].write_bytes(onnx_bytes(graph))
        else:
            source, arrays = (torch_source if target == "torch" else keras_source)(graph, weights.name)
            drafts[main].write_text(source, encoding="utf-8")
            np.savez(drafts[weights], **arrays)  # type: ignore[arg-type]
        for suffix, content in described.items():
            text = json.dumps(content, ensure_ascii=False, indent=1)
            drafts[main.with_suffix(suffix)].write_text(text, encoding="utf-8")
    return written
