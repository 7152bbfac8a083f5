"""Inputs for a model that is known only by its graph."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import onnx_ir as ir

from ...onnxruntime._unpad import KeepPaddingError, batch_inputs
from .sessions import Feeds

#: What exporters call the free axes of pictures and sound.
_USUAL_SIZES = {"num_channels": 3, "height": 224, "width": 224, "feature_size": 80}
_WHISPER_FRAMES = 3000
_BATCH = 2


def _shape(value: ir.Value, length: int, batch: int, has_tokens: bool) -> list[int]:
    if value.shape is None or value.dtype is None or not isinstance(value.type, ir.TensorType):
        raise ValueError(f"the input {value.name} has no declared shape, so no sample can be made; pass --inputs")
    # A cache starts empty, so that the mask is as long as the tokens.
    is_cache = (
        has_tokens and len(value.shape) >= 4 and value.dtype.is_floating_point() and "pixel" not in str(value.name)
    )
    free = _WHISPER_FRAMES if value.name == "input_features" else 0 if is_cache else length
    return [
        size if isinstance(size, int) else _USUAL_SIZES.get(str(size.value), free if axis else batch)
        for axis, size in enumerate(value.shape)
    ]


def _fill(value: ir.Value, shape: list[int], words: int, random: np.random.Generator) -> np.ndarray:
    name = str(value.name).lower()
    assert value.dtype is not None
    if "mask" in name:
        numbers: np.ndarray = np.ones(shape)
        if len(shape) == 2:
            numbers[1:, max(shape[1] * 2 // 3, 1) :] = 0
    elif value.dtype.is_floating_point():
        numbers = random.standard_normal(shape)
    elif "position" in name and shape:
        numbers = np.broadcast_to(np.arange(shape[-1]), shape)
    elif value.dtype == ir.DataType.BOOL or "type" in name:
        numbers = np.zeros(shape)
    else:
        numbers = random.integers(min(words - 1, 3), words, shape)
    return np.array(numbers, value.dtype.numpy())


def _words(value: ir.Value) -> int:
    """The rows of the table that it picks from."""
    tables = (use.node.inputs[0] for use in value.uses() if use.node.op_type == "Gather" and use.idx == 1)
    tensors = (ir.convenience.get_const_tensor(table) for table in tables if table is not None)
    return min((tensor.shape.numpy()[0] for tensor in tensors if tensor is not None), default=2)


def _sample(model: ir.Model, batch: int | None, length: int) -> Feeds:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    has_tokens = any(value.dtype is not None and value.dtype.is_integer() for value in inputs)
    fixed = (value.shape[0] for value in inputs if value.shape and len(value.shape) > 1)
    batch = batch or next((size for size in fixed if isinstance(size, int)), _BATCH)
    random = np.random.default_rng(0)
    return {str(x.name): _fill(x, _shape(x, length, batch, has_tokens), _words(x), random) for x in inputs}


def guesses(model: ir.Model, length: int | None) -> list[Feeds]:
    """Padded batches, to be tried in turn: a model may have few positions."""
    return [_sample(model, None, own) for own in ([length] if length else [512, 64, 8])]


def mask_name(model: ir.Model) -> str | None:
    """Of the input that says where the padding is."""
    try:
        return batch_inputs(model.graph)[1].name
    except KeepPaddingError:
        return None


def with_tokens(model: ir.Model, tokens: np.ndarray, mask: np.ndarray) -> Feeds:
    """Any other input, such as positions or an empty cache, is made to fit."""
    given = {"input_ids": tokens, mask_name(model): mask}
    return {name: given.get(name, feed).astype(feed.dtype) for name, feed in _sample(model, *tokens.shape).items()}


def describe(feeds: Feeds) -> str:
    return ", ".join(f"{name} {list(feed.shape)}" for name, feed in list(feeds.items())[:2])


def read_feeds(path: Path) -> Feeds:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, BadZipFile):
        raise ValueError(f"{path} is not an .npz file of arrays; write it with numpy.savez(path, name=array)") from None
