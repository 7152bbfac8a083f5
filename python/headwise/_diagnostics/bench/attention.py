"""The attention call on one shape, for Headwise and each installed peer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._engine.attention import attention
from ..._engine.runtime import get_num_threads
from .ggml_peer import ggml_makers, has_ggml
from .shapes import Shape
from .workload import OURS, Maker, Settings, Workload, deferred, is_installed, relative_difference

FLEX = "FlexAttention"
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def _inputs(shape: Shape) -> list[Any]:
    random = np.random.default_rng(0)
    heads = (shape.heads, shape.kv_heads, shape.kv_heads)

    def draw(*sizes: int) -> Any:
        if not is_installed("torch"):
            return random.standard_normal(sizes, np.float32).astype(shape.dtype)
        import torch

        if shape.device != "cpu":
            return torch.randn(sizes, dtype=getattr(torch, shape.dtype), device=shape.device)
        return torch.from_numpy(random.standard_normal(sizes, np.float32)).to(getattr(torch, shape.dtype), copy=True)

    if shape.packed:
        projection = draw(shape.batch, shape.keys, sum(heads), shape.size).swapaxes(1, 2)
        inputs = [projection[:, sum(heads[:index]) :][:, :count] for index, count in enumerate(heads)]
    else:
        lengths = (shape.queries, shape.keys, shape.keys)
        inputs = [draw(shape.batch, count, length, shape.size) for count, length in zip(heads, lengths, strict=True)]
    inputs[2][..., 0] *= shape.outlier
    return inputs


def _dense_mask(shape: Shape) -> NDArray[np.bool_] | None:
    """For what the peers have no option for."""
    if shape.padded:
        return np.arange(shape.keys) < shape.key_lengths[:, None, None, None]
    if shape.window is None and not (shape.causal and shape.queries != shape.keys):
        return None
    offset = shape.keys - shape.queries
    mask = np.tri(shape.queries, shape.keys, offset, bool)
    return mask if shape.window is None else mask & ~np.tri(shape.queries, shape.keys, offset - shape.window, bool)


def with_backward(function: Callable[[], Any], inputs: list[Any]) -> Callable[[], Any]:
    import torch

    for tensor in inputs:
        tensor.requires_grad_()
    gradient = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(0)).to(inputs[0])
    return lambda: torch.autograd.grad(function(), inputs, gradient)


def _torch_peers(shape: Shape, inputs: list[Any], mask: Any) -> tuple[Callable[[], Any], dict[str, Callable[[], Any]]]:
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    q, k, v = inputs
    grouped = shape.heads != shape.kv_heads
    stock = partial(sdpa, q, k, v, mask, shape.dropout, shape.causal and mask is None, enable_gqa=grouped)
    if not grouped or shape.queries > 1 or mask is not None or shape.backward:
        return stock, {}
    return stock, {
        "PyTorch, heads folded": lambda: sdpa(q.view(shape.batch, shape.kv_heads, -1, shape.size), k, v).view(q.shape)
    }


def _flex_peer(shape: Shape, inputs: list[Any]) -> Callable[[], Any]:
    """It is compiled at its first call."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    offset, window = shape.keys - shape.queries, shape.window or shape.keys

    def is_visible(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return (key <= query + offset) & (key > query + offset - window)

    torch.compiler.reset()  # Or after a few shapes it would stop compiling, and run far slower.
    mask = create_block_mask(is_visible, None, None, shape.queries, shape.keys, shape.device) if shape.causal else None
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, *inputs, block_mask=mask, enable_gqa=shape.heads != shape.kv_heads)


def contenders(
    shape: Shape, with_flex: bool = False
) -> tuple[dict[str, Callable[[], Any]], dict[str, Callable[[], Any]]]:
    """Headwise and PyTorch, and what is shown aside."""
    inputs = _inputs(shape)
    mask: Any = _dense_mask(shape)
    if mask is not None and is_installed("torch"):
        import torch

        mask = torch.from_numpy(mask).to(shape.device)
    options: dict[str, Any] = {"dropout": shape.dropout} if shape.dropout else {}
    if shape.dense_mask or shape.padded:
        options["mask"] = mask
    elif shape.causal:
        options |= {
            "causal": True,
            "offset": shape.keys - shape.queries,
            "window": shape.window and (shape.window - 1, 0),
        }
    functions: dict[str, Callable[[], Any]] = {OURS: partial(attention, *inputs, **options)}
    asides: dict[str, Callable[[], Any]] = {}
    if is_installed("torch"):
        functions["PyTorch"], asides = _torch_peers(shape, inputs, mask)
    if with_flex:
        functions[FLEX] = _flex_peer(shape, inputs)
    if shape.backward:
        functions = {name: with_backward(function, inputs) for name, function in functions.items()}
    return functions, asides


def _inference_peers(shape: Shape, threads: int) -> dict[str, Maker]:
    """Those that are installed, and have an operator for the job."""
    if shape.backward or shape.dropout or shape.dtype == "float64":
        return {}
    inputs = [np.ascontiguousarray(x.float() if is_installed("torch") else x, np.float32) for x in _inputs(shape)]
    mask, makers = _dense_mask(shape), {}
    if is_installed("onnx", "onnxruntime") and shape.dtype != "bfloat16":
        typed = [x.astype(shape.dtype, copy=False) for x in inputs]
        makers["ORT Attention"] = deferred("onnx_peers", "attention_peer", shape, typed, mask, threads)
        if shape.heads == shape.kv_heads and mask is None:
            makers["ORT MultiHeadAttention"] = deferred("onnx_peers", "multi_head_peer", shape, typed, threads)
        if shape.queries == 1 or (shape.causal and shape.queries == shape.keys):
            makers["ORT GroupQueryAttention"] = deferred("onnx_peers", "group_query_peer", shape, typed, threads)
    if is_installed("openvino"):
        makers["OpenVINO"] = deferred("openvino_peer", "openvino_peer", shape, inputs, mask, threads)
    if has_ggml():
        whole = np.tri(shape.keys, dtype=bool) if shape.causal and mask is None else mask
        makers |= ggml_makers(inputs, whole, shape.dtype, threads)
    return makers


def attention_workload(shape: Shape) -> Workload:
    functions, asides = contenders(shape)
    if shape.dtype in ("bfloat16", "float16") and shape.queries > 1 and not shape.dropout:
        asides["Own float32"] = contenders(replace(shape, dtype="float32"))[0][OURS]

    def compare_without_dropout() -> float:
        """Its patterns differ between libraries."""
        results = [function() for function in contenders(replace(shape, dropout=0.0))[0].values()]
        return relative_difference(results[0], results[-1])

    return Workload(
        name=shape.name,
        shape=str(shape),
        contenders=functions,
        asides=asides,
        makers=_inference_peers(shape, get_num_threads()),
        operations=shape.operations,
        bytes_read=shape.cache_bytes if shape.queries == 1 and shape.cache_bytes >= 1 << 26 else None,
        tolerance=TOLERANCES[shape.dtype],
        check=compare_without_dropout if shape.dropout else None,
    )


def attention_workloads(settings: Settings) -> Iterator[Workload]:
    return (attention_workload(shape) for shape in settings.shapes if is_installed("torch") or not shape.needs_torch)
