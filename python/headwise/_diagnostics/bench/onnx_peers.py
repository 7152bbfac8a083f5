"""ONNX Runtime's attention operators, each given its own preferred layout and preallocated results."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from .shapes import Shape

Arrays = dict[str, NDArray[Any]]


def _runner(operator: str, feeds: Arrays, results: Arrays, threads: int, **attributes: Any) -> Callable[[], Any]:
    def described(arrays: Arrays) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    node = helper.make_node(
        operator, list(feeds), list(results), domain="" if operator == "Attention" else "com.microsoft", **attributes
    )
    graph = helper.make_graph([node], operator, described(feeds), described(results))
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, feeds), (binding.bind_output, results)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run(keep_alive: object = feeds) -> NDArray[Any]:
        session.run_with_iobinding(binding)
        return results["y"]

    return run


def _tokens(x: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(len(x), x.shape[2], -1)


def _by_heads(shape: Shape, run: Callable[[], Any]) -> Callable[[], Any]:
    view = run().reshape(shape.batch, shape.queries, shape.heads, shape.size).swapaxes(1, 2)
    return lambda: (run(), view)[1]


def attention_peer(
    shape: Shape, inputs: list[NDArray[Any]], mask: NDArray[np.bool_] | None, threads: int
) -> Callable[[], Any]:
    feeds = dict(zip("qkv", inputs, strict=True))
    if onnxruntime.__version__.startswith("1.23."):  # It pairs grouped heads with the wrong keys.
        feeds |= {name: feeds[name].repeat(shape.heads // shape.kv_heads, 1) for name in "kv"}
    if mask is not None:
        feeds["mask"] = np.broadcast_to(mask, (*mask.shape[:-2], shape.queries, shape.keys)).copy()
    results = {"y": np.empty_like(inputs[0])}
    return _runner("Attention", feeds, results, threads, is_causal=int(shape.causal and mask is None))


def multi_head_peer(shape: Shape, inputs: list[NDArray[Any]], threads: int) -> Callable[[], Any]:
    q, k, v = inputs
    feeds, results = {"q": _tokens(q), "k": k, "v": v}, {"y": _tokens(q).copy()}
    attributes = {"num_heads": shape.heads, "unidirectional": int(shape.causal)}
    return _by_heads(shape, _runner("MultiHeadAttention", feeds, results, threads, **attributes))


def group_query_peer(shape: Shape, inputs: list[NDArray[Any]], threads: int) -> Callable[[], Any]:
    q, k, v = inputs
    # The cache is shared between past and present, so it is not copied.
    past_k, past_v = k.copy(), v.copy()
    feeds = {
        "q": _tokens(q),
        "k": _tokens(k[:, :, -shape.queries :]),
        "v": _tokens(v[:, :, -shape.queries :]),
        "past_k": past_k,
        "past_v": past_v,
        "lengths": np.full(shape.batch, shape.keys - 1, np.int32),
        "total": np.array(shape.keys, np.int32),
    }
    results = {"y": _tokens(q).copy(), "present_k": past_k, "present_v": past_v}
    sizes = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads, "local_window_size": shape.window or -1}
    return _by_heads(shape, _runner("GroupQueryAttention", feeds, results, threads, **sizes))
